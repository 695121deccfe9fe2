//! What NCCL's logs say of the job as a whole: its communicators, its library and its machines.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use ringwright_engine::comm::MAX_RANKS;
use ringwright_scenarios::write::Network;
use ringwright_sim::catalogue::Catalogue;
use ringwright_sim::library::Library;
use ringwright_text::pattern;

use super::links::Pictures;
use super::records::{LoggedRanks, Message};
use crate::setting::Setting;

const MAX_COMMUNICATORS: usize = 4_000_000;

/// A communicator as one rank's log shows it.
pub struct CommunicatorView {
    pub address: String,
    pub ranks: u32,
    pub rank: Option<u32>,
    /// The same for all of its members.
    pub id: Option<String>,
}

#[derive(Default)]
pub struct RankActivity {
    /// In the order in which they first show.
    pub communicators: Vec<CommunicatorView>,
    pub calls: u64,
}

#[derive(Default)]
pub struct Facts {
    pub loggers: BTreeMap<usize, RankActivity>,
    communicator_count: usize,
    torn: u64,
    library: Option<String>,
    gpu: Option<&'static str>,
    /// By the size of the communicator.
    nodes: BTreeMap<u32, u32>,
    /// Of the first communicator: for collectives, and for sends.
    channels: Option<(u32, Option<u32>)>,
    rings: Option<u32>,
    variables: BTreeMap<String, String>,
    network: Option<&'static str>,
    nics: Option<(usize, bool)>,
    paths: BTreeSet<&'static str>,
    pictures: Pictures,
}

impl RankActivity {
    pub fn communicator(&self, address: &str) -> Option<usize> {
        self.communicators.iter().rposition(|communicator| communicator.address == address)
    }

    pub fn world_rank(&self, world: u32) -> Option<u32> {
        self.communicators.iter().find(|communicator| communicator.ranks == world)?.rank
    }
}

impl Facts {
    pub fn add(&mut self, message: Message) -> Result<(), String> {
        let Some(logger) = message.logger else {
            self.add_setting(&message);
            return Ok(());
        };
        let activity = self.loggers.entry(logger).or_default();
        let call = message.call();
        let start = pattern!(
            r"comm (0x[0-9a-f]+) rank ([0-9]+) nranks ([0-9]+) cudadev(?:.* commid (0x[0-9a-f]+) |.* parent \S+ (?:(?:split|child)count ([0-9]+) )?color (-?[0-9]+) )?.*- init"
        );
        let communicator = match (&call, message.is_call()) {
            (Some(call), _) => call.ranks.map(|ranks| CommunicatorView {
                address: call.communicator.into(),
                ranks,
                rank: None,
                id: None,
            }),
            (None, true) => None,
            (None, false) => start.captures(message.text).and_then(|found| {
                let split = found.get(6).map(|colour| {
                    format!(
                        "{} {}",
                        found.get(5).map_or("", |count| count.as_str()),
                        colour.as_str()
                    )
                });
                let id = found.get(4).map(|id| id.as_str().into()).or(split);
                Some(CommunicatorView {
                    address: found[1].into(),
                    ranks: found[3].parse().ok()?,
                    rank: found[2].parse().ok(),
                    id,
                })
            }),
        };
        activity.calls += u64::from(call.is_some());
        self.torn += u64::from(message.is_call() && call.is_none());
        let is_new = |communicator: &CommunicatorView| {
            activity
                .communicator(&communicator.address)
                .is_none_or(|at| activity.communicators[at].ranks != communicator.ranks)
        };
        if let Some(communicator) = communicator.filter(|communicator| {
            (1..=MAX_RANKS).contains(&communicator.ranks) && is_new(communicator)
        }) {
            activity.communicators.push(communicator);
            self.communicator_count += 1;
        }
        if !message.is_call() {
            self.pictures.add(logger, message.text);
            self.add_setting(&message);
        }
        match self.communicator_count {
            ..=MAX_COMMUNICATORS => Ok(()),
            _ => Err(format!(
                "the ranks have more than the limit of {MAX_COMMUNICATORS} communicators"
            )),
        }
    }

    fn add_setting(&mut self, &Message { text, is_cut, .. }: &Message) {
        let find = |pattern: &regex::Regex| pattern.captures(text);
        if let Some(found) =
            find(pattern!(r"\b([nr]ccl) version *:? *([0-9]\.[0-9]{1,3}\.[0-9]{1,3})"))
        {
            self.library.get_or_insert(format!("{}-{}", &found[1], &found[2]));
        } else if let Some(found) = find(pattern!(r"rank +[0-9]+ .*device +[0-9]+ \[[^\]]*\] (.+)"))
        {
            self.gpu = self.gpu.or_else(|| Catalogue::built_in().product(&found[1], 0));
        } else if self.gpu.is_none() && pattern!(r"\b(nvidia|tesla|instinct) ").is_match(text) {
            self.gpu = Catalogue::built_in().named_in(text);
        } else if let Some(found) = find(pattern!(r"nranks ([0-9]+) nnodes ([0-9]+) ")) {
            self.nodes.extend(found[1].parse::<u32>().ok().zip(found[2].parse::<u32>().ok()));
        } else if let Some(found) =
            find(pattern!(r"^([0-9]+) coll channels,(?:.* ([0-9]+) p2p channels,)?"))
        {
            let sends = found.get(2).and_then(|count| count.as_str().parse().ok());
            self.channels = self.channels.or(found[1].parse().ok().map(|count| (count, sends)));
        } else if let Some(found) = find(pattern!(r"^channel 00/([0-9]{2,}) :")) {
            self.rings = self.rings.or(found[1].parse().ok());
        } else if !is_cut
            && let Some(found) =
                find(pattern!(r"^(nccl_[a-z0-9_]+) set by environment to ([a-z0-9^,]+)\.?$"))
        {
            let name = found[1].to_uppercase();
            let mut library = Library::named("nccl").unwrap_or_default().0;
            if library.set(&name, &found[2]) == Ok(true) {
                self.variables.insert(name, found[2].into());
            }
        } else if text.starts_with("net/ib : using [0]") && !is_cut {
            self.nics =
                Some((pattern!(r"\[[0-9]+\]").find_iter(text).count(), text.contains("/roce")));
        } else if let Some(name) = text.strip_prefix("using network ") {
            let kinds = [
                ("ib", "infiniband"),
                ("socket", "tcp"),
                ("fastrak", "tcpxo"),
                ("gpudirecttcpx", "tcpx"),
            ];
            self.network = self
                .network
                .or(kinds.iter().find(|kind| name.starts_with(kind.0)).map(|kind| kind.1));
        } else if let Some(found) = find(pattern!(r"selected provider is (efa|cxi)")) {
            self.network = Some(if &found[1] == "efa" { "efa" } else { "slingshot" });
        }
        self.paths.extend(["via p2p", "via shm"].into_iter().filter(|path| text.contains(path)));
    }

    pub fn world(&self) -> Option<u32> {
        self.loggers
            .values()
            .flat_map(|activity| &activity.communicators)
            .map(|communicator| communicator.ranks)
            .max()
    }

    pub fn setting(&self, loggers: &LoggedRanks, world: u32) -> Setting {
        let active = || {
            self.loggers
                .iter()
                .filter(|each| !each.1.communicators.is_empty())
                .map(|each| &loggers.all[*each.0])
        };
        let hosts = HashSet::<_>::from_iter(active().map(|logger| &logger.host)).len() as u32;
        let processes =
            HashSet::<_>::from_iter(active().map(|logger| (&logger.host, logger.process))).len();
        let mut env = self.variables.clone();
        let (collective, sends) = match self.channels {
            Some((collective, sends)) => (Some(collective), sends),
            None => (self.rings, None),
        };
        for (name, count) in [
            ("NCCL_MIN_NCHANNELS", collective),
            ("NCCL_MAX_NCHANNELS", collective),
            ("NCCL_MAX_P2P_NCHANNELS", sends),
        ] {
            if let Some(count @ 1..=64) = count {
                env.insert(name.into(), count.to_string());
            }
        }
        let network = self.network.map(|kind| match self.nics {
            Some((count @ ..=128, is_roce)) if kind == "infiniband" => {
                Network { kind: if is_roce { "roce" } else { kind }, nics_per_node: Some(count) }
            }
            _ => Network { kind, nics_per_node: None },
        });
        let lacks_p2p = self.paths == BTreeSet::from(["via shm"]);
        let all_have_logged = active().count() as u32 >= world;
        let mut notes = Vec::new();
        if self.torn > 0 {
            notes.push(format!(
                "calls that are left out, because their lines are torn: {}",
                self.torn
            ));
        }
        let launch = match processes < active().count() {
            true if loggers.has_shared_thread => Some("one-thread"),
            true => Some("thread-per-gpu"),
            false => None,
        };
        Setting {
            links: self.pictures.links(&mut notes),
            nodes: self.nodes.get(&world).copied().or(all_have_logged.then_some(hosts)),
            gpu: self.gpu,
            network,
            p2p: lacks_p2p.then_some(false),
            library: self.library.clone(),
            env,
            launch,
            notes,
        }
    }
}
