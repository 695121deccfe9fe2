//! Examining a machine: what is tried, what is read, and what to change.

pub mod child;
mod cluster;
pub mod probes;
mod system;

use std::fmt;
use std::path::Path;

use child::{DEADLINE, ProbeError};
use probes::Gpu;
use ringwright_os::libraries::RUNTIMES;
use ringwright_sim::quirks::Quirk;
use ringwright_text::table::left;
use ringwright_text::{SCHEMA, Table, printable};
use ringwright_types::units::Bytes;
use serde::Serialize;
use system::System;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Ok,
    /// Nothing has failed, but some jobs would.
    Advice,
    Fault,
    Unknown,
    /// There is nothing to try it on.
    Absent,
}

#[derive(Debug, Serialize)]
pub struct Check {
    name: &'static str,
    status: Status,
    detail: String,
    remedy: Option<&'static str>,
}

impl Check {
    fn new(name: &'static str, status: Status, detail: impl fmt::Display) -> Self {
        Self { name, status, detail: printable(&detail.to_string()), remedy: None }
    }

    fn remedy(self, remedy: &'static str) -> Self {
        Self { remedy: Some(remedy), ..self }
    }

    fn of(name: &'static str, answer: &Result<String, ProbeError>, remedy: &'static str) -> Self {
        match answer {
            Ok(detail) => Self::new(name, Status::Ok, detail),
            Err(error) => Self::new(name, Status::Fault, error).remedy(remedy),
        }
    }
}

#[derive(Debug, Default, Serialize)]
pub struct Examination {
    schema: u32,
    gpus: Vec<Gpu>,
    checks: Vec<Check>,
    quirks: Vec<&'static str>,
    /// The `cluster` and `quirks` keys, as YAML.
    scenario: String,
}

fn ask(arguments: &[&str]) -> Result<String, ProbeError> {
    child::probe(arguments, DEADLINE)
}

impl Examination {
    pub fn of_this_machine() -> Self {
        let mut found = Self { schema: SCHEMA, ..Self::default() };
        for (name, _) in RUNTIMES {
            found.checks.push(match ask(&["runtime", name]) {
                Ok(library) if library.is_empty() => {
                    Check::new(name, Status::Absent, "not installed")
                }
                answer => Check::of(name, &answer, "Reinstall it: its library does not load."),
            });
        }
        found.find_gpus();
        let (p2p, quirks) = found.try_gpus();
        let remedy =
            "Let a user's processes open each other's files under /proc; until then they use TCP.";
        found.checks.push(Check::of("shared memory", &ask(&["shared-memory"]), remedy));

        let limits = system::limits();
        let system = System(Path::new("/"));
        let nics = system.nics();
        found.checks.extend([system.iommu(), system.kernel_options()]);
        found.checks.extend(system::judge_limits(&limits, !nics.is_empty()));
        found.scenario = cluster::describe(&found.gpus, p2p, &nics, &limits, &quirks);
        found.quirks = quirks.iter().map(|quirk| quirk.name()).collect();
        found
    }

    fn find_gpus(&mut self) {
        let has_runtime =
            self.checks.iter().any(|check| check.status == Status::Ok && check.name != "libfabric");
        let check = match has_runtime.then(|| ask(&["gpus"])) {
            None => Check::new(
                "GPUs",
                Status::Absent,
                "none; the host backend and the simulator need none",
            ),
            Some(Err(ProbeError::Failed(cause))) if cause.contains("is not available") => {
                Check::new("GPUs", Status::Absent, cause)
            }
            Some(answer) => {
                self.gpus = answer
                    .iter()
                    .flat_map(|text| serde_json::from_str::<Vec<Gpu>>(text))
                    .flatten()
                    .collect();
                let name = |gpu: &Gpu| format!("{} ({})", gpu.name, Bytes(gpu.memory_bytes));
                let names: Vec<_> = self.gpus.iter().map(name).collect();
                let runs = names
                    .chunk_by(|a, b| a == b)
                    .map(|alike| format!("{} × {}", alike.len(), alike[0]));
                let listed = answer.map(|_| runs.collect::<Vec<_>>().join(", "));
                Check::of(
                    "GPUs",
                    &listed,
                    "See whether the vendor's smi tool works, and what the kernel's log says.",
                )
            }
        };
        self.checks.push(check);
    }

    /// Returns whether the GPUs have peer access, and the quirks that have shown.
    fn try_gpus(&mut self) -> (bool, Vec<Quirk>) {
        let mut p2p = true;
        let mut quirks = Vec::new();
        if self.gpus.is_empty() {
            return (p2p, quirks);
        }
        let remedy = "See with the vendor's smi tool what holds the memory.";
        self.checks.push(Check::of("allocation", &ask(&["allocation"]), remedy));
        self.checks.push(match (self.gpus.len() > 1).then(|| ask(&["peer-copies"])) {
            None => Check::new("peer copies", Status::Absent, "there is one GPU"),
            Some(Ok(detail)) if detail.starts_with(probes::NO_PEER_ACCESS) => {
                p2p = false;
                Check::new(
                    "peer copies",
                    Status::Advice,
                    detail + "; traffic goes through host memory",
                )
            }
            Some(answer) => {
                quirks.extend(match &answer {
                    Err(ProbeError::Hung(_)) => Some(Quirk::AcsHang),
                    Err(ProbeError::Failed(cause)) if cause.starts_with(probes::WRONG_BYTES) => {
                        Some(Quirk::PeerWritesDropped)
                    }
                    _ => None,
                });
                let remedy = quirks
                    .first()
                    .map_or("See what the kernel's log says.", |quirk| quirk.remedies()[0]);
                Check::of("peer copies", &answer, remedy)
            }
        });
        let ipc = ask(&["ipc"]);
        if ipc.is_err() {
            quirks.push(Quirk::IpcExportFails);
        }
        self.checks.push(Check::of(
            "IPC export and import",
            &ipc,
            "In a container, share the IPC and PID namespaces.",
        ));
        (p2p, quirks)
    }

    pub fn is_healthy(&self) -> bool {
        self.checks.iter().all(|check| check.status != Status::Fault)
    }
}

impl fmt::Display for Examination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut table = Table::new([left("check"), left("status"), left("finding")]);
        for Check { name, status, detail, .. } in &self.checks {
            table.row(&[name, &format!("{status:?}").to_lowercase(), detail]);
        }
        writeln!(f, "{table}")?;
        for check in &self.checks {
            for remedy in check.remedy.iter() {
                writeln!(f, "{}: {remedy}\n", check.name)?;
            }
        }
        write!(f, "# This machine, as the start of a scenario\n{}", self.scenario)
    }
}
