# Runs nvcc, and fails if ptxas serialised wgmma (its notes C75xx) or spilled registers. Either can
# double a kernel's time, and neither is an error to nvcc.
output=$("$@" 2>&1)
status=$?
[ -z "$output" ] || printf '%s\n' "$output" >&2
if printf '%s' "$output" | grep -qE '\(C75[0-9]{2}\)|Registers are spilled'; then
  echo "treefold: this nvcc makes a Hopper kernel slow. Use CUDA 13.0, or accept it with" \
    "-C cmake.define.TREEFOLD_CHECK_KERNELS=OFF." >&2
  exit 1
fi
exit $status
