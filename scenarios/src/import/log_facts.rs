//! What NCCL's logs say of the job as a whole: its communicators, its library and its machines.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use ringwright_engine::comm::MAX_RANKS;
use ringwright_sim::catalogue::Catalogue;
use ringwright_sim::library::Library;

use super::Setting;
use super::log_records::{Message, Workers};
use crate::lines::pattern;

const MAX_COMMUNICATORS: usize = 4_000_000;

/// A communicator as one worker has it.
pub struct Seat {
    pub address: String,
    pub ranks: u32,
    pub rank: Option<u32>,
    /// The same for all of its members.
    pub id: Option<String>,
}

#[derive(Default)]
pub struct Activity {
    /// In the order in which they first show.
    pub seats: Vec<Seat>,
    pub calls: u64,
}

#[derive(Default)]
pub struct Facts {
    pub workers: BTreeMap<usize, Activity>,
    seats: usize,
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
}

impl Activity {
    pub fn seat(&self, address: &str) -> Option<usize> {
        self.seats.iter().rposition(|seat| seat.address == address)
    }

    pub fn world_rank(&self, world: u32) -> Option<u32> {
        self.seats.iter().find(|seat| seat.ranks == world)?.rank
    }
}

impl Facts {
    pub fn add(&mut self, message: Message) -> Result<(), String> {
        let Some(worker) = message.worker else {
            self.add_setting(&message);
            return Ok(());
        };
        let (activity, call) = (self.workers.entry(worker).or_default(), message.call());
        let start = pattern!(
            r"comm (0x[0-9a-f]+) rank ([0-9]+) nranks ([0-9]+) cudadev(?:.* commid (0x[0-9a-f]+) |.* parent \S+ (?:(?:split|child)count ([0-9]+) )?color (-?[0-9]+) )?.*- init"
        );
        let seat = match (&call, message.is_call()) {
            (Some(call), _) => call.ranks.map(|ranks| Seat {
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
                Some(Seat {
                    address: found[1].into(),
                    ranks: found[3].parse().ok()?,
                    rank: found[2].parse().ok(),
                    id,
                })
            }),
        };
        activity.calls += u64::from(call.is_some());
        self.torn += u64::from(message.is_call() && call.is_none());
        let is_new = |seat: &Seat| {
            activity.seat(&seat.address).is_none_or(|at| activity.seats[at].ranks != seat.ranks)
        };
        if let Some(seat) =
            seat.filter(|seat| (1..=MAX_RANKS).contains(&seat.ranks) && is_new(seat))
        {
            activity.seats.push(seat);
            self.seats += 1;
        }
        if !message.is_call() {
            self.add_setting(&message);
        }
        match self.seats {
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
        } else if let Some(found) = find(pattern!(r"nranks ([0-9]+) nnodes ([0-9]+) ")) {
            self.nodes.extend(found[1].parse::<u32>().ok().zip(found[2].parse::<u32>().ok()));
        } else if let Some(found) =
            find(pattern!(r"^([0-9]+) coll channels,(?:.* ([0-9]+) p2p channels,)?"))
        {
            let sends = found.get(2).and_then(|count| count.as_str().parse().ok());
            self.channels = self.channels.or(found[1].parse().ok().map(|count| (count, sends)));
        } else if let Some(found) = find(pattern!(r"^channel 00/([0-9]{2,}) :")) {
            self.rings = self.rings.or(found[1].parse().ok());
        } else if let Some(found) =
            find(pattern!(r"^(nccl_[a-z0-9_]+) set by environment to ([a-z0-9^,]+)\.?$"))
                .filter(|_| !is_cut)
        {
            let (name, mut library) =
                (found[1].to_uppercase(), Library::named("nccl").unwrap_or_default().0);
            self.variables.extend(
                (library.set(&name, &found[2]) == Ok(true)).then(|| (name, found[2].into())),
            );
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
        self.workers.values().flat_map(|activity| &activity.seats).map(|seat| seat.ranks).max()
    }

    pub fn setting(&self, workers: &Workers, world: u32) -> Setting {
        let active = || {
            self.workers
                .iter()
                .filter(|each| !each.1.seats.is_empty())
                .map(|each| &workers.all[*each.0])
        };
        let hosts = HashSet::<_>::from_iter(active().map(|worker| &worker.host)).len() as u32;
        let processes =
            HashSet::<_>::from_iter(active().map(|worker| (&worker.host, worker.process))).len();
        let mut variables = self.variables.clone();
        let (collective, sends) =
            self.channels.map_or((self.rings, None), |(count, sends)| (Some(count), sends));
        for (name, count) in [
            ("NCCL_MIN_NCHANNELS", collective),
            ("NCCL_MAX_NCHANNELS", collective),
            ("NCCL_MAX_P2P_NCHANNELS", sends),
        ] {
            variables.extend(
                count
                    .filter(|count| (1..=64).contains(count))
                    .map(|count| (name.into(), count.to_string())),
            );
        }
        let variables: Vec<_> =
            variables.iter().map(|(name, value)| format!("{name}: \"{value}\"")).collect();
        let network = self.network.map(|kind| {
            match self.nics.filter(|nics| kind == "infiniband" && nics.0 <= 128) {
                Some((count, is_roce)) => format!(
                    "network: {{ kind: {}, nics_per_node: {count} }}",
                    if is_roce { "roce" } else { kind }
                ),
                None => format!("network: {{ kind: {kind} }}"),
            }
        });
        let lacks_p2p = self.paths == BTreeSet::from(["via shm"]);
        let keys = [
            (!variables.is_empty()).then(|| format!("env: {{ {} }}", variables.join(", "))),
            (processes < active().count()).then(|| "launch: thread-per-gpu".into()),
        ];
        Setting {
            ranks: world,
            nodes: self
                .nodes
                .get(&world)
                .copied()
                .or((active().count() as u32 >= world).then_some(hosts)),
            gpu: self.gpu,
            cluster: network.into_iter().chain(lacks_p2p.then(|| "p2p: false".into())).collect(),
            keys: keys.into_iter().flatten().collect(),
            library: self.library.clone(),
            notes: Vec::from_iter((self.torn > 0).then(|| {
                format!("calls that are left out, because their lines are torn: {}", self.torn)
            })),
        }
    }
}
