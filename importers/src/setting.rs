//! Completes a scenario from a trace and from what the files say of the cluster.

use std::collections::BTreeMap;

use ringwright_engine::comm::MAX_RANKS;
use ringwright_scenarios::write::{Cluster, Links, Network, ScenarioFile};
use ringwright_sim::catalogue::STAND_IN;
use ringwright_text::BadInput;

use crate::align::align;
use crate::trace::Trace;

const USUAL_GPUS_PER_NODE: u32 = 8;
const MAX_GPUS_PER_NODE: u32 = 128;
pub const ONLY_THE_START_FITS: &str = "the job repeats too little, so only its start fits";

pub struct Imported {
    pub scenario: String,
    /// What the files lack, and what stands in for it.
    pub notes: Vec<String>,
}

/// What the files say besides the calls. `None` means that they do not say.
#[derive(Default)]
pub struct Setting {
    pub nodes: Option<u32>,
    pub gpu: Option<&'static str>,
    pub links: Option<Links>,
    pub network: Option<Network>,
    pub p2p: Option<bool>,
    pub library: Option<String>,
    pub env: BTreeMap<String, String>,
    pub launch: Option<&'static str>,
    pub notes: Vec<String>,
}

impl Setting {
    /// `source` names the kind of file, for the scenario's first line.
    pub fn into_scenario(self, source: &str, trace: &Trace) -> Result<Imported, BadInput> {
        let ranks = trace.world_size;
        if !(1..=MAX_RANKS).contains(&ranks) {
            let cause = format!("the job has {ranks} ranks, and the limit is {MAX_RANKS}");
            return Err(BadInput(cause));
        }
        let mut notes = self.notes;
        let folded = align(trace);
        if folded.is_cut {
            notes.push(ONLY_THE_START_FITS.into());
        }
        let gpus_per_node = match self.nodes {
            Some(nodes) if ranks.is_multiple_of(nodes) && ranks / nodes <= MAX_GPUS_PER_NODE => {
                ranks / nodes
            }
            _ => {
                let divides = |&count: &u32| ranks.is_multiple_of(count);
                let gpus = (1..=USUAL_GPUS_PER_NODE).rfind(divides).unwrap_or(1);
                notes.push(format!(
                    "the number of nodes is not given; {gpus} GPUs in each are assumed"
                ));
                gpus
            }
        };
        if self.gpu.is_none() {
            notes.push(format!("the GPU is not given; {STAND_IN} stands in"));
        }
        if self.library.is_none() {
            notes.push("the library's version is not given; the newest stands in".into());
        }
        let file = ScenarioFile {
            cluster: Cluster {
                gpu: self.gpu.unwrap_or(STAND_IN),
                nodes: ranks / gpus_per_node,
                gpus_per_node,
                links: self.links,
                network: self.network,
                p2p: self.p2p,
                ..Cluster::default()
            },
            library: Some(self.library.unwrap_or("nccl".into())),
            env: self.env,
            launch: self.launch,
            workload: folded.steps(),
        };
        let mut comments = vec![format!(
            "From {source}. Add the job's own memory and compute with `alloc` and `compute`."
        )];
        comments.extend(notes.iter().map(|note| format!("Note: {note}")));
        let scenario = file.to_yaml(&comments);
        ringwright_scenarios::parse(&scenario)
            .map_err(|error| BadInput(format!("the files describe no possible job: {error}")))?;
        Ok(Imported { scenario, notes })
    }
}
