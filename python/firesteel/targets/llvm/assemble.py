"""From LLVM IR to machine code."""

import llvmlite.binding as llvm

from ..._compat.machine import runnable_instruction_sets
from .isa import CPUS, Cpu


class Assembler:
    """Turns LLVM IR into code for one CPU, on one thread at a time."""

    def __init__(self, cpu: Cpu) -> None:
        if cpu.triple == CPUS[runnable_instruction_sets()[0]].triple:
            llvm.initialize_native_target()
            llvm.initialize_native_asmprinter()
        else:
            llvm.initialize_all_targets()
            llvm.initialize_all_asmprinters()
        self._machine = llvm.Target.from_triple(cpu.triple).create_target_machine(
            cpu.name, opt=1, reloc="pic", codemodel="small"
        )
        self._head = f'target datalayout = "{self._machine.target_data}"\n'
        self._head += f'target triple = "{cpu.triple}"\n'
        self._context = llvm.create_context()

    def object_code(self, text: str) -> bytes:
        with self._module(text) as module:
            return self._machine.emit_object(module)

    def assembly(self, text: str) -> str:
        with self._module(text) as module:
            return self._machine.emit_assembly(module)

    def _module(self, text: str) -> llvm.ModuleRef:
        module = llvm.parse_assembly(self._head + text, self._context)
        # The code generator aborts the process on invalid IR, where this raises.
        module.verify()
        # The writer has hoisted and shared values. What is left is to put its slots in registers.
        options = llvm.create_pipeline_tuning_options(speed_level=0)
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.run(module, llvm.create_pass_builder(self._machine, options))
        return module
