// RUN: tilewright opt %s --pass assign-devices --target znver4 | FileCheck %s --check-prefix ZEN
// RUN: tilewright opt %s --pass assign-devices --target neoverse-n1 | FileCheck %s --check-prefix ARM
// A module that has its target keeps it.
// RUN: tilewright opt %s --pass assign-devices --target znver4 \
// RUN:   | tilewright opt - --pass assign-devices | FileCheck %s --check-prefix ZEN

// ZEN: #hal.executable.target<"llvm-cpu", "embedded-elf-x86_64", {cpu = "znver4"
// ZEN: stream.affinity.default = #hal.device.affinity<@cpu>
// ZEN-SAME: l2_bytes = 1048576 : i64, {{.*}}vectors = {{.*}}lanes = 16 : i64, name = "AVX-512"
// ZEN: util.global private @cpu = #device_target_local
// ZEN-NOT: util.global

// ARM: #hal.executable.target<"llvm-cpu", "embedded-elf-arm_64", {cpu = "neoverse-n1"
// ARM: vectors = {instructions = ["llvm.aarch64.neon.sdot"], lanes = 4 : i64, name = "NEON"
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  return %x : tensor<4xf32>
}
