"""A model as the proposer, in three roles: planner and coder, or repairer after a failure."""

import time
from dataclasses import dataclass

from treefold._errors import UserError
from treefold.tune.proposers._chat import Chat, Message, Reply, Tool
from treefold.tune.proposers._reply import reply_format, submit_reply, without_thinking
from treefold.tune.proposers._tools import answer, code_tools, profiling_tools
from treefold.tune.search._loop import BudgetSpent, NoProposal
from treefold.tune.search._prompt import assignment
from treefold.tune.search._run import Run
from treefold.tune.search._state import Node

_PLANNER = (
    "You plan the next change to a kernel. Work out from the evidence what bounds it, and choose "
    "the one change that should gain most. Reply with that change in one line, then a short plan "
    "that a coder can follow. Write no full code."
)
_CODER = (
    "You write fast kernels. Carry out the plan. The result must be right on any valid input: a "
    "strict judge checks it, and rejects shortcuts."
)
_REPAIRER = (
    "You repair a kernel that a judge has rejected. Find the cause in the judge's message, and "
    "mend it without giving up the kernel's aim."
)
_MOST_TOOL_ROUNDS = 8
_MOST_REMINDERS = 2


@dataclass
class _Conversation:
    chat: Chat
    run: Run
    deadline: float | None
    role: str
    tools: list[Tool]
    messages: list[Message]

    def reply(self) -> Reply:
        """The model's answer, after the tools that it calls."""
        for rounds_left in range(_MOST_TOOL_ROUNDS, -1, -1):
            reply = self._ask(may_call=rounds_left > 0)
            if reply.is_cut_off or not reply.calls:
                return reply
            answers = [(call, answer(call, self.tools)) for call in reply.calls]
            self.messages += [*reply.messages, *self.chat.results(answers)]
        raise NoProposal("the model kept calling tools.")

    def remind(self, reply: Reply, fault: str) -> None:
        text = without_thinking(reply.text) or "(nothing)"
        self.messages += [
            {"role": "assistant", "content": text, **reply.reasoning},
            {
                "role": "user",
                "content": f"That cannot be used: {fault} Send the whole reply again.",
            },
        ]

    def _ask(self, *, may_call: bool) -> Reply:
        state = self.run.state
        if state.spent() or (self.deadline is not None and time.monotonic() >= self.deadline):
            raise BudgetSpent
        reply = self.chat.ask(self.role, self.messages, self.tools, may_call=may_call)
        if reply.tokens is None and state.budget.tokens is not None:
            raise UserError("the server does not count tokens, so a budget of tokens cannot hold.")
        self.run.record("spent", tokens=reply.tokens or 0)
        return reply


@dataclass(frozen=True)
class ModelProposer:
    chat: Chat
    author: str
    use_tools: bool

    def __call__(self, run: Run, node: Node, deadline: float | None) -> None:
        with run.exclusive():
            job = assignment(run, node)
        tools = [*profiling_tools(run, job.parent), *code_tools()] if self.use_tools else []

        def converse(role: str, *parts: str) -> _Conversation:
            opening = {"role": "user", "content": "\n\n".join([job.prompt, *parts])}
            return _Conversation(self.chat, run, deadline, role, tools, [opening])

        form = reply_format(run.task)
        if job.is_repair:
            self._write(converse(_REPAIRER, form), node)
            return
        if not node.plan:  # a resumed run keeps the plan that it has paid for
            plan = without_thinking(converse(_PLANNER).reply().text)
            if not plan:
                raise NoProposal("the planner's reply is empty. A larger --reply-tokens may help.")
            run.record("planned", node=node.number, plan=plan)
        self._write(converse(_CODER, f"# Plan\n\n{node.plan}", form), node)

    def _write(self, conversation: _Conversation, node: Node) -> None:
        for _ in range(1 + _MOST_REMINDERS):
            reply = conversation.reply()
            if reply.is_cut_off:  # even with a closed block: more files may have been to come
                fault = "the reply was cut off at the limit of --reply-tokens, and must be shorter."
            else:
                try:
                    submit_reply(conversation.run, node, reply.text, self.author)
                except UserError as error:
                    fault = str(error)
                else:
                    return
            conversation.remind(reply, fault)
        raise NoProposal(fault)
