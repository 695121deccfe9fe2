//! How long the largest training job takes to simulate, and a large one to plan.
//!
//!     cargo bench --bench planning

use std::io::Write;
use std::process::Command;
use std::time::Instant;

const LLAMA: &str = "
cluster: { gpu: h100-sxm, gpus_per_node: 8, nodes: 2048, network: { kind: roce, speed: 400Gb/s } }
library: nccl
workload:
  - training: { model: llama-3-405b, tp: 8, pp: 16, vp: 8, zero: 2, seq_len: 8192, global_batch: 2048 }
";
const DEEPSEEK: &str = "
cluster: { preset: dgx-h100, nodes: 256 }
library: nccl
workload:
  - training: { model: deepseek-v3, global_batch: 15360, precision: fp8, expert_dispatch: deepep }
";

fn main() {
    let cases = [
        ("a step of Llama-3 405B on 16,384 GPUs", "sim", LLAMA),
        ("a plan for DeepSeek-V3 on 2,048 GPUs", "plan", DEEPSEEK),
    ];
    for (name, command, scenario) in cases {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        file.write_all(scenario.as_bytes()).unwrap();
        let start = Instant::now();
        let mut ringwright = Command::new(env!("CARGO_BIN_EXE_ringwright"));
        let output = ringwright.arg(command).arg(file.path()).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        println!("{name}: {:.1?}", start.elapsed());
    }
}
