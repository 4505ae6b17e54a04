"""A reranker on a CPU: a classifier scores many passages for one query, which it computes once.

    python examples/reranker.py

After `treefold.fold`, training and ranking are plain Transformers. So that nothing is downloaded, a
small random model first learns which passage answers which query.
"""

import torch
import transformers

import treefold

INSTRUCTION = "Judge whether the passage answers the query.\n"
PASSAGES = {
    "France": "Paris lies on the Seine.",
    "Egypt": "Cairo is on the Nile.",
    "Austria": "The Danube flows through Vienna.",
    "Italy": "Rome was built by the Tiber.",
}


def build_model():
    config = transformers.Qwen3Config(
        vocab_size=256,  # a token is a byte
        pad_token_id=0,
        num_labels=1,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=16,
    )
    return transformers.Qwen3ForSequenceClassification(config)


def relevance(model):
    """[queries, passages]"""
    queries = (f"{INSTRUCTION}Query: the capital of {country}\nPassage: " for country in PASSAGES)
    rows = [torch.tensor(list((q + p).encode())) for q in queries for p in PASSAGES.values()]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side="left")
    return model(ids, attention_mask=ids != 0, use_cache=False).logits.view(len(PASSAGES), -1)


def teach(model, steps):
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    for _ in range(steps):
        loss = torch.nn.functional.cross_entropy(relevance(model), torch.arange(len(PASSAGES)))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


if __name__ == "__main__":
    torch.manual_seed(0)
    model = treefold.fold(build_model())
    teach(model, steps=100)
    with torch.no_grad():
        folded, stock = relevance(model), relevance(treefold.unfold(model))
    for country, best in zip(PASSAGES, folded.argmax(1), strict=True):
        print(f"{country:8} {list(PASSAGES.values())[best]}")
    print(f"The scores differ from the unfolded model's by {(folded - stock).abs().max():.1e}.")
