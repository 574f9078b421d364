"""The innermost loops of ARM kernels, read from the machine code and given to llvm-mca.

`pytest --full -s` prints the estimates. It needs Debian's llvm-19 and gcc-aarch64-linux-gnu.
"""

import re
import shutil
import subprocess

import pytest

from modeldrop.compiler.tvm import targets
from rigs.layers import Layers

LLVM_MCA, OBJDUMP = "llvm-mca-19", "aarch64-linux-gnu-objdump"
PRODUCTS = {"fmla": 4, "smlal": 4, "smlal2": 4, "sdot": 16}
# LLVM times the Cortex-A76 as an A57. The Neoverse N1 is its server form, and has a model.
MODELS = {"cortex-a76": "neoverse-n1"}
LAYERS = {
    "1x1": lambda net, x: net.conv(x, 96, (1, 1)),
    "3x3": lambda net, x: net.conv(x, 64, (3, 3)),
    "3x3 stride 2": lambda net, x: net.conv(x, 64, (3, 3), stride=2),
    "depthwise 3x3": lambda net, x: net.conv(x, 64, (3, 3), groups=None),
}


def innermost_loops(library):
    """Each as its instructions, without the branch back."""
    listing = subprocess.check_output([OBJDUMP, "-d", "--no-show-raw-insn", library], text=True)
    straight = {}
    for address, instruction in re.findall(r"^ *([0-9a-f]+):\t(.*?)(?:\s*//.*)?$", listing, re.M):
        if re.match(r"(b|b\.\w+|bl|blr|ret|[ct]bn?z)\b", instruction):
            to = re.search(r"([0-9a-f]+) <", instruction)
            if to and to[1] in straight:
                yield [line for at, line in straight.items() if int(at, 16) >= int(to[1], 16)]
            straight = {}
        else:
            straight[address] = instruction


def products(loop):
    return sum(PRODUCTS.get(line.split()[0], 0) for line in loop)


def only_sums(loop):
    return not any(line.startswith(("fsub", "fadd", "fcvt")) for line in loop)


def cycles(loop, core):
    command = [LLVM_MCA, "-mtriple=aarch64", f"-mcpu={core}", "-iterations=100"]
    report = subprocess.check_output(command, input="\n".join(loop), text=True)
    return int(re.search(r"Total Cycles: +(\d+)", report)[1]) / 100


@pytest.mark.parametrize("core", ["cortex-a53", "cortex-a72", "cortex-a76"])
@pytest.mark.parametrize("dtype", ["float32", "int8", "uint8"])
@pytest.mark.parametrize("layer", LAYERS)
def test_sums_stay_in_registers_and_use_the_best_instruction(
    build, scale, tmp_path, layer, dtype, core
):
    if scale(True, False) or not all(map(shutil.which, (LLVM_MCA, OBJDUMP))):
        pytest.skip(f"only with --full, {LLVM_MCA} and {OBJDUMP}")
    net, library = Layers(dtype), tmp_path / "model.tvm"
    source = net.save(tmp_path / "model", LAYERS[layer](net, net.input("x", [1, 40, 40, 64])))
    build(source, targets.resolve(core), library)
    # Tails and Winograd's transforms also multiply, but they read the stack by design.
    loops = [loop for loop in innermost_loops(library) if products(loop) and only_sums(loop)]
    hottest, model = max(loops, key=products), MODELS.get(core, core)
    alone = [line for line in hottest if products([line])]
    rate, limit = (products(hottest) / cycles(loop, model) for loop in (hottest, alone))
    print(f"\n{core} {dtype} {layer}: {rate:.1f} multiply-adds a cycle, of at most {limit:.1f}")
    has_dot = core == "cortex-a76" and not layer.startswith("depthwise")
    wanted = "fmla" if dtype == "float32" else "sdot" if has_dot else "smlal"
    assert {line.split()[0].rstrip("2") for line in alone} == {wanted}
    # Here LLVM's order for an in-order core stores one register and loads it again.
    allowed = 2 if (core, dtype, layer) == ("cortex-a53", "float32", "depthwise 3x3") else 0
    assert max(sum("[sp" in line for line in loop) for loop in loops) <= allowed
