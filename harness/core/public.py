"""The module that each public name of `harness` comes from."""

_WORDS = ("BlockTable", "In", "InOut", "Lengths", "Offsets", "OneOf", "Out", "Slots")
MODULES = {
    **dict.fromkeys(_WORDS, "harness.core.words"),
    "Accelerator": "harness.core.chips",
    "Backend": "harness.runtime.backend",
    "Unsupported": "harness.core.errors",
    "add_draft_model": "harness.backends.draft",
    "assert_conforms": "harness.tools.example.assertion",
    "import_kernel": "harness.backends.packages.importing",
    "load_cuda": "harness.backends.cuda",
    "operation": "harness.ops.declared.decorator",
}
