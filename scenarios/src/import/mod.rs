//! A scenario from what a job has left behind: NCCL's logs, or PyTorch's flight-recorder dumps.

mod alignment;
mod dump;
mod log_facts;
mod log_records;
mod log_steps;
mod pickle;

use std::fmt::Display;
use std::path::{Path, PathBuf};

use ringwright_engine::comm::MAX_RANKS;
use ringwright_sim::catalogue::STAND_IN;

use crate::BadInput;
use crate::lines::refusal;

const MAX_FILES: usize = 1 << 17;
const USUAL_GPUS_PER_NODE: u32 = 8;

pub struct Imported {
    pub scenario: String,
    /// What the files lack, and what stands in for it.
    pub notes: Vec<String>,
}

/// What a scenario has besides its steps.
#[derive(Default)]
struct Setting {
    ranks: u32,
    nodes: Option<u32>,
    gpu: Option<&'static str>,
    /// Further lines of `cluster`, and of the top level.
    cluster: Vec<String>,
    keys: Vec<String>,
    library: Option<String>,
    notes: Vec<String>,
}

impl Setting {
    fn with(self, source: &str, steps: impl Display) -> Result<Imported, BadInput> {
        let Self { ranks, nodes, gpu, cluster, keys, library, mut notes } = self;
        if !(1..=MAX_RANKS).contains(&ranks) {
            return Err(BadInput(format!(
                "the job has {ranks} ranks, and the limit is {MAX_RANKS}"
            )));
        }
        let nodes =
            nodes.filter(|&nodes| nodes > 0 && ranks.is_multiple_of(nodes) && ranks / nodes <= 128);
        let usual =
            (1..=USUAL_GPUS_PER_NODE).rfind(|&each| ranks.is_multiple_of(each)).unwrap_or(1);
        let gpus = nodes.map_or(usual, |nodes| ranks / nodes);
        notes.extend(
            nodes.is_none().then(|| {
                format!("the number of nodes is not given; {gpus} GPUs in each are assumed")
            }),
        );
        notes.extend(gpu.is_none().then(|| format!("the GPU is not given; {STAND_IN} stands in")));
        notes.extend(
            library
                .is_none()
                .then(|| "the library's version is not given; the newest stands in".into()),
        );
        let lines = |lead: &str, lines: &[String]| -> String {
            lines.iter().map(|line| format!("{lead}{line}\n")).collect()
        };
        let scenario = format!(
            "# From {source}. Add the job's own memory and compute with `alloc` and `compute`.\n{}\
             cluster:\n  gpu: {}\n  nodes: {}\n  gpus_per_node: {gpus}\n{}library: {}\n{}workload:\n{steps}",
            lines("# Note: ", &notes),
            gpu.unwrap_or(STAND_IN),
            ranks / gpus,
            lines("  ", &cluster),
            library.as_deref().unwrap_or("nccl"),
            lines("", &keys),
        );
        crate::parse(&scenario)
            .map_err(|error| BadInput(format!("the files describe no possible job: {error}")))?;
        Ok(Imported { scenario, notes })
    }
}

fn files_of(path: &Path) -> Result<Vec<PathBuf>, BadInput> {
    match path.metadata().map_err(|error| refusal(path, error))? {
        kind if kind.is_file() => Ok(vec![path.into()]),
        kind if kind.is_dir() => {
            let entries = path.read_dir().map_err(|error| refusal(path, error))?.flatten();
            let mut files: Vec<_> = entries
                .map(|entry| entry.path())
                .filter(|path| path.is_file())
                .take(MAX_FILES + 1)
                .collect();
            files.sort();
            Ok(files)
        }
        _ => Err(refusal(path, "it has to be read twice, so it must be a plain file")),
    }
}

/// A folder stands for its files.
pub fn import(paths: &[PathBuf]) -> Result<Imported, BadInput> {
    let files = paths.iter().map(|path| files_of(path)).collect::<Result<Vec<_>, _>>()?.concat();
    if !(1..=MAX_FILES).contains(&files.len()) {
        return Err(BadInput(format!(
            "an import takes 1 to {MAX_FILES} files, not {}",
            files.len()
        )));
    }
    let are_dumps = files.iter().map(|path| dump::is_one(path)).collect::<Result<Vec<_>, _>>()?;
    match (
        are_dumps.iter().position(|&is_dump| is_dump),
        are_dumps.iter().position(|&is_dump| !is_dump),
    ) {
        (Some(dump), Some(log)) => Err(refusal(
            &files[log],
            format!(
                "it is no flight-recorder dump, as {:?} is; import one kind at a time",
                files[dump]
            ),
        )),
        (Some(_), None) => alignment::import(&files),
        (None, _) => log_steps::import(&files),
    }
}
