//! The scenario that a seed stands for.

use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;
use ringwright_engine::algorithms::Algorithm;
use ringwright_runner::Outcome;
use ringwright_runner::Outcome::Completed;
use ringwright_sim::quirks::Quirk;
use ringwright_types::operation::{Collective, DataType, ReduceOp};

pub struct Case {
    pub text: String,
    pub faults: Vec<&'static str>,
    /// The outcomes that its faults allow.
    pub allowed: &'static [Outcome],
}

/// Faults that the engine must ride out.
const SURVIVABLE: [&str; 6] =
    ["slow link", "straggler", "short flap", "no p2p", "tight budget", "small BAR1"];
/// Faults of which a case has at most one, with the outcomes that each allows.
const FATAL: [(&str, &[Outcome]); 7] = [
    ("mismatch", &[Outcome::Mismatch]),
    ("skipped call", &[Outcome::Hang]),
    ("both send first", &[Outcome::Hang]),
    ("opposite orders", &[Outcome::Hang]),
    ("no budget", &[Outcome::OutOfMemory]),
    ("kill", &[Outcome::Error, Outcome::Hang, Completed]),
    ("long flap", &[Outcome::Error, Completed]),
];

pub fn fault_names() -> impl Iterator<Item = &'static str> {
    let quirks = Quirk::ALL.iter().map(|quirk| quirk.name());
    SURVIVABLE.into_iter().chain(quirks).chain(FATAL.map(|fault| fault.0))
}

struct CaseRng(Pcg64Mcg);

impl CaseRng {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        *choices.choose(&mut self.0).expect("there is a choice")
    }

    fn chance(&mut self, probability: f64) -> bool {
        self.0.random_bool(probability)
    }

    /// A call on one of `groups`, each of which is a name and a size.
    fn call(&mut self, groups: &[(&str, u32)], streams: &[&str]) -> String {
        let (group, ranks) = self.pick(groups);
        let stream = self.pick(streams);
        let collective =
            if self.chance(0.3) { Collective::AllReduce } else { self.pick(Collective::ALL) };
        let mut keys = format!("group: {group}, stream: {stream}");
        if collective != Collective::Barrier {
            let dtype = self.pick(DataType::ALL);
            let blocks = u64::from(collective.blocks(ranks));
            let most = self.pick(&[4, 200, 3000, 3000, 30_000, 150_000]);
            let count = self.0.random_range(0..=most) / dtype.bytes() / blocks;
            keys += &format!(", size: {}, dtype: {dtype}", count * dtype.bytes() * blocks);
        }
        if collective.reduces() {
            keys += &format!(", op: {}", self.pick(ReduceOp::ALL));
        }
        if collective.has_root() {
            keys += &format!(", root: {}", self.0.random_range(0..ranks));
        }
        format!("{{ {collective}: {{ {keys} }} }}")
    }

    fn workload(&mut self, ranks: u32) -> Vec<String> {
        let size =
            self.pick(&(1..=ranks).filter(|size| ranks.is_multiple_of(*size)).collect::<Vec<_>>());
        let stride = self.pick(&[1, ranks / size]);
        let mut steps = vec![format!("group: {{ name: part, size: {size}, stride: {stride} }}")];
        let groups = [("world", ranks), ("world", ranks), ("part", size)];
        let streams = ["main", "side"];
        for _ in 0..self.0.random_range(1..=3) {
            let any = self.call(&groups, &streams);
            let on_main = self.call(&groups, &streams[..1]);
            match self.0.random_range(0..6) {
                0 => steps.push(format!("repeat: {{ times: 3, steps: [ {any}, {on_main} ] }}")),
                1 => steps.extend([
                    format!("capture: {{ name: graph, steps: [ {on_main} ] }}"),
                    format!("repeat: {{ times: 2, steps: [ {{ replay: graph }}, {any} ] }}"),
                ]),
                2 => steps.extend(["compute: 20us".into(), any]),
                _ => steps.push(any),
            }
        }
        steps.push(self.pick(&["destroy: part", "forget: part", "sync"]).into());
        steps
    }
}

/// The steps by which the program itself goes wrong.
fn mistake(name: &str, ranks: u32, size: u32) -> Vec<String> {
    let others = (1..ranks).map(|rank| rank.to_string()).collect::<Vec<_>>().join(", ");
    let on = |ranks: &str, steps: &str| format!("only: {{ ranks: [{ranks}], steps: [ {steps} ] }}");
    let reduce =
        |size: u32, group: &str| format!("{{ all_reduce: {{ size: {size}, group: {group} }} }}");
    let world = reduce(size, "world");
    let twin = reduce(size, "twin");
    match name {
        "mismatch" => vec![on("0", &reduce(size + 8, "world")), on(&others, &world)],
        "skipped call" => vec![on(&others, &world)],
        "both send first" => [(0, 1), (1, 0)]
            .map(|(own, peer)| {
                // A smaller send would not wait for its receive.
                let size = size + 16 * 1024;
                let [send, recv] = ["send: { to", "recv: { from"]
                    .map(|way| format!("{{ {way}: {peer}, size: {size} }} }}"));
                on(&format!("{own}"), &format!("{send}, {recv}"))
            })
            .into(),
        "opposite orders" => vec![
            format!("group: {{ name: twin, size: {ranks} }}"),
            on("0", &format!("{world}, {twin}")),
            on(&others, &format!("{twin}, {world}")),
        ],
        _ => Vec::new(),
    }
}

pub fn case(seed: u64) -> Case {
    let rng = &mut CaseRng(Pcg64Mcg::seed_from_u64(seed));
    let (nodes, gpus) = rng.pick(&[
        (1, 1),
        (1, 2),
        (1, 3),
        (1, 4),
        (1, 5),
        (1, 8),
        (2, 1),
        (2, 2),
        (2, 3),
        (3, 1),
        (3, 2),
        (7, 1),
    ]);
    let sharing = if nodes * gpus <= 3 { rng.pick(&[1, 1, 2]) } else { 1 };
    let ranks = nodes * gpus * sharing;
    let mut faults: Vec<_> = SURVIVABLE.into_iter().filter(|_| rng.chance(0.12)).collect();
    let quirk = rng.chance(0.15).then(|| rng.pick(Quirk::ALL).name());
    let fatal = (ranks > 1 && rng.chance(0.3)).then(|| rng.pick(&FATAL));
    faults.extend(quirk.into_iter().chain(fatal.map(|fatal| fatal.0)));
    faults.retain(|fault| nodes > 1 || !fault.ends_with("flap") && !fault.ends_with("BAR1"));
    let when = |fault: &str, text: &str| {
        if faults.contains(&fault) { text.to_owned() } else { String::new() }
    };

    let gpu = rng.pick(&["h100-sxm", "v100-sxm2-16gb", "mi300x", "l40s", "a100-pcie-40gb"]);
    let network = rng.pick(&["infiniband", "efa", "tcp"]);
    let options = when("no p2p", ", p2p: false") + &when("small BAR1", ", limits: { bar1: 2MiB }");
    let algorithm = if rng.chance(0.3) { "auto" } else { rng.pick(Algorithm::ALL).name() };
    let budget = if faults.contains(&"no budget") {
        ", RINGWRIGHT_BUDGET: 1K".into()
    } else {
        when("tight budget", ", RINGWRIGHT_BUDGET: 600K")
    };
    let flap = |lasts| {
        format!(
            ", {{ link_flap: {{ node: random, nic: random, at: {{ uniform: [0, 50us] }}, for: {lasts} }} }}"
        )
    };
    let injected = [
        when("slow link", ", { slow_link: { node: random, gpu: random, factor: 0.05 } }"),
        when("straggler", ", { straggler: { rank: random, factor: 30 } }"),
        when("short flap", &flap("5ms")),
        when("long flap", &flap("1min")),
        when("kill", ", { kill: { rank: random, at: { uniform: [0, 150us] } } }"),
    ];
    // Host memory is outside the budget.
    let thriftiest = if faults.contains(&"no budget") { "staged" } else { "host" };
    let mut steps = rng.workload(ranks);
    steps.extend(mistake(fatal.map_or("", |fatal| fatal.0), ranks, rng.pick(&[8, 4096, 120_000])));
    let text = format!(
        "cluster: {{ gpu: {gpu}, nodes: {nodes}, gpus_per_node: {gpus}, ranks_per_gpu: {sharing}, network: {{ kind: {network} }}{options} }}\n\
         launch: {}\nquirks: [{}]\n\
         env: {{ RINGWRIGHT_ALGORITHM: {algorithm}, RINGWRIGHT_TRANSPORT: {}, RINGWRIGHT_POOL: {}, RINGWRIGHT_MAX_CHANNELS: {}{budget} }}\n\
         faults: [ {{ jitter: {{ launch: {{ exponential: {} }}, step: {{ exponential: {} }} }} }}{} ]\nworkload:\n  - {}\n",
        rng.pick(&["process-per-gpu", "thread-per-gpu", "thread-per-gpu", "one-thread"]),
        quirk.unwrap_or(""),
        rng.pick(&["auto", "auto", "auto", "staged", thriftiest]),
        rng.pick(&["0", "1MiB", "64MiB"]),
        rng.pick(&[2, 3, 8, 32]),
        rng.pick(&["100ns", "20us"]),
        rng.pick(&["10ns", "2us", "20us"]),
        injected.concat(),
        steps.join("\n  - "),
    );
    Case { text, faults, allowed: fatal.map_or(&[Completed], |fatal| fatal.1) }
}
