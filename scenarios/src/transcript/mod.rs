//! What a job's processes have written in their journals, as a scenario or a memory report.

mod align;
pub(crate) mod fold;
mod memory;
pub(crate) mod words;

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io;
use std::io::{BufRead, BufReader};
use std::path::Path;

pub use memory::MemoryReport;
use ringwright_sim::catalogue::{Catalogue, STAND_IN};
use ringwright_telemetry::trace::{Event, Joined, Line};
use ringwright_types::Rank;
use ringwright_types::units::MIB;

/// A loop's lines are alike, so each is kept once.
#[derive(Default)]
pub struct Transcript {
    lines: Vec<Line>,
    /// Each rank's lines, in order.
    ranks: BTreeMap<Rank, Vec<u32>>,
}

impl Transcript {
    /// A process that was killed may have left half a line, which is ignored.
    pub fn read(folder: &Path) -> io::Result<Self> {
        let (mut transcript, mut known) = (Self::default(), HashMap::new());
        let mut files = std::fs::read_dir(folder)?
            .map(|entry| entry.and_then(|entry| Ok((entry.metadata()?.modified()?, entry.path()))))
            .collect::<io::Result<Vec<_>>>()?;
        files.sort();
        for (_, path) in files {
            for text in BufReader::new(File::open(path)?).split(b'\n') {
                let number = known.entry(text?).or_insert_with_key(|text| {
                    transcript.lines.push(serde_json::from_slice(text).ok()?);
                    Some(transcript.lines.len() as u32 - 1)
                });
                if let Some(number) = *number {
                    let rank = transcript.lines[number as usize].rank;
                    transcript.ranks.entry(rank).or_default().push(number);
                }
            }
        }
        Ok(transcript)
    }

    pub fn is_empty(&self) -> bool {
        self.joinings().next().is_none()
    }

    fn joinings(&self) -> impl Iterator<Item = &Joined> {
        self.lines.iter().filter_map(|line| match &line.event {
            Event::Joined(joined) => Some(joined),
            _ => None,
        })
    }

    /// The YAML, and what it leaves out.
    pub fn scenario(&self) -> Option<(String, Vec<String>)> {
        let widest = self.joinings().max_by_key(|joined| joined.members.len())?;
        let ranks = self.joinings().flat_map(|joined| joined.members.iter().copied()).max()? + 1;
        let (steps, mut warnings) = align::steps(self, ranks);
        if self.ranks.len() < ranks as usize {
            warnings.push(format!(
                "{} of the job's {ranks} ranks ran here, so groups and transfers that had none of them are missing",
                self.ranks.len()
            ));
        }
        let notes: String =
            warnings.iter().map(|warning| format!("# Note: {warning}.\n")).collect();
        let head = "# A job's communicators and calls. Add its own memory and its time between calls\n# with `alloc` and `compute`.";
        let cluster = cluster(widest, ranks);
        Some((format!("{head}\n{notes}cluster:\n{cluster}workload:\n{steps}"), warnings))
    }
}

fn cluster(widest: &Joined, ranks: u32) -> String {
    let nodes = if ranks.is_multiple_of(widest.nodes) { widest.nodes } else { 1 };
    let (gpu, sharing) = match Catalogue::built_in().product(&widest.device, widest.device_bytes) {
        Some(name) => (
            format!("{name}\n  memory: {}MiB", widest.device_bytes / MIB),
            Some(widest.ranks_per_device).filter(|&each| (ranks / nodes).is_multiple_of(each)),
        ),
        None => (format!("{STAND_IN}  # a stand-in: the device is not in the catalogue"), None),
    };
    let gpus = ranks / nodes / sharing.unwrap_or(1);
    let sharing = sharing.filter(|&each| each > 1).map(|each| format!("  ranks_per_gpu: {each}\n"));
    format!(
        "  gpu: {gpu}\n  nodes: {nodes}\n  gpus_per_node: {gpus}\n{}",
        sharing.unwrap_or_default()
    )
}
