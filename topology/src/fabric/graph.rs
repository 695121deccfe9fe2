//! Switches and hosts with their links, and the tiers that those form.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::FabricFile;

/// Switches are numbered from 0. A link's weight is its speed, or 1 where that is not known.
#[derive(Default)]
pub struct Graph {
    /// For each switch, the others that it is joined to.
    pub links: Vec<Vec<(usize, u32)>>,
    /// For each host, the switches that it is joined to.
    pub hosts: Vec<Vec<(usize, u32)>>,
}

fn weight<'a>(links: impl IntoIterator<Item = &'a (usize, u32)>) -> f64 {
    links.into_iter().map(|&(_, weight)| f64::from(weight)).sum()
}

/// To two decimals. Uplinks to spare make nothing faster.
fn ratio(down: f64, up: f64) -> Option<f64> {
    (up > 0.0).then(|| (100.0 * (down / up).clamp(1.0, 1000.0)).round() / 100.0)
}

impl Graph {
    /// For each switch, its hops from the nearest leaf.
    fn levels(&self) -> Vec<usize> {
        let mut levels = vec![usize::MAX; self.links.len()];
        let mut due: VecDeque<_> =
            self.hosts.iter().flatten().map(|&(leaf, _)| (leaf, 0)).collect();
        while let Some((switch, level)) = due.pop_front() {
            if levels[switch] == usize::MAX {
                levels[switch] = level;
                due.extend(self.links[switch].iter().map(|&(other, _)| (other, level + 1)));
            }
        }
        levels
    }

    /// For each switch, the lowest that it reaches over hosts and the links that `joins` accepts.
    fn parts(&self, joins: impl Fn(usize, usize) -> bool) -> Vec<usize> {
        let mut neighbours: Vec<Vec<usize>> = vec![Vec::new(); self.links.len()];
        for (switch, links) in self.links.iter().enumerate() {
            neighbours[switch]
                .extend(links.iter().map(|link| link.0).filter(|&other| joins(switch, other)));
        }
        for pair in self.hosts.iter().flat_map(|links| links.windows(2)) {
            neighbours[pair[0].0].push(pair[1].0);
            neighbours[pair[1].0].push(pair[0].0);
        }
        let mut parts = vec![usize::MAX; neighbours.len()];
        for first in 0..parts.len() {
            let mut due = vec![first];
            while let Some(switch) = due.pop() {
                if parts[switch] == usize::MAX {
                    parts[switch] = first;
                    due.extend(&neighbours[switch]);
                }
            }
        }
        parts
    }

    /// Whether some host's leaves reach each other through no switch.
    pub fn has_separate_rails(&self) -> bool {
        let switches = Self { links: self.links.clone(), hosts: Vec::new() }.parts(|_, _| true);
        let mut pairs = self.hosts.iter().flat_map(|links| links.windows(2));
        pairs.any(|pair| switches[pair[0].0] != switches[pair[1].0])
    }

    /// The ratios mean something only if the links' weights are their speeds.
    pub fn tiers(&self) -> Result<FabricFile, String> {
        if self.hosts.is_empty() {
            return Err("it names no node".into());
        }
        let levels = self.levels();
        let top = levels.iter().copied().filter(|&level| level != usize::MAX).max().unwrap_or(0);
        let groups = self.parts(|_, _| false);
        let pods = self.parts(|a, b| levels[a].max(levels[b]) <= 1);
        let mut sizes = BTreeMap::<usize, BTreeMap<usize, usize>>::new();
        let mut down = vec![0.0; levels.len()];
        for links in &self.hosts {
            let leaf = links[0].0;
            *sizes.entry(pods[leaf]).or_default().entry(groups[leaf]).or_default() += 1;
            for &(leaf, weight) in links {
                down[leaf] += f64::from(weight);
            }
        }
        let up = |switch: usize| {
            let is_up =
                |link: &&(usize, u32)| levels[switch] == 0 || levels[link.0] > levels[switch];
            weight(self.links[switch].iter().filter(is_up))
        };
        let at_level = |level| Vec::from_iter((0..levels.len()).filter(|&at| levels[at] == level));
        let leaves = at_level(0);
        let mut of_pods = BTreeMap::<usize, [f64; 2]>::new();
        for &leaf in &leaves {
            of_pods.entry(pods[leaf]).or_default()[0] += down[leaf].min(up(leaf));
        }
        for spine in at_level(1) {
            of_pods.entry(pods[spine]).or_default()[1] += up(spine);
        }
        let has_pods = sizes.len() > 1 && top > 1;
        let whole = self.parts(|_, _| true);
        let are_leaves_joined =
            |&leaf: &usize| self.links[leaf].iter().any(|link| levels[link.0] == 0);
        let notes = [
            (top > 2, "tiers above the third are taken to be no limit"),
            (
                BTreeSet::from_iter(leaves.iter().map(|&leaf| whole[leaf])).len() > 1,
                "no switch joins all leaves, but they are simulated as if one did",
            ),
            (leaves.iter().any(are_leaves_joined), "links between leaves are taken for uplinks"),
        ];
        Ok(FabricFile {
            nodes: self.hosts.len(),
            nodes_per_leaf: sizes.values().flat_map(BTreeMap::values).copied().collect(),
            nodes_per_pod: sizes
                .values()
                .filter(|_| has_pods)
                .map(|pod| pod.values().sum())
                .collect(),
            leaves: leaves.len(),
            oversubscription: leaves
                .iter()
                .filter_map(|&leaf| ratio(down[leaf], up(leaf)))
                .reduce(f64::max),
            pod_oversubscription: of_pods
                .values()
                .filter(|_| has_pods)
                .filter_map(|&[down, up]| ratio(down, up))
                .reduce(f64::max),
            notes: notes.into_iter().filter(|note| note.0).map(|note| note.1.into()).collect(),
            ..FabricFile::default()
        })
    }
}
