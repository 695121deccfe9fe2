//! NCCL's choice of algorithm, protocol and channels for a call, by its own estimates.

use ringwright_engine::plan::MAX_PEERS;
use ringwright_types::operation::{Collective, Operation, ReduceOp};

use super::data::Data;
use super::profile::Profile;
use super::shape::{Local, Shape};
use super::variables::{Scheme, VendorProtocol};

/// PAT's plan has a step for each rank, so it is modelled only this far.
const MAX_PAT_RANKS: u32 = 256;
const NVLS_LATENCY: f64 = 25.0;

#[derive(Clone, Copy, Debug)]
pub struct Choice {
    pub scheme: Scheme,
    pub protocol: VendorProtocol,
    pub channels: u32,
}

impl Scheme {
    pub(super) fn reduces_in_nvswitch(self, shape: &Shape) -> bool {
        matches!(self, Self::Nvls | Self::NvlsTree | Self::CollNet) && shape.nvls_channels > 0
    }
}

pub fn choose(profile: &Profile, shape: &Shape, operation: &Operation) -> Choice {
    let variables = &profile.variables;
    let bytes = operation.size(shape.ranks);
    let all = Scheme::ALL
        .iter()
        .flat_map(|&scheme| VendorProtocol::ALL.iter().map(move |&protocol| (scheme, protocol)));
    let priced = all.filter_map(|(scheme, protocol)| {
        let (latency, bandwidth) = estimate(profile, shape, operation, scheme, protocol)?;
        // What the variables rule out is used only where nothing else applies.
        let is_ruled_out = |allowed: Option<bool>| allowed == Some(false);
        let scheme_out =
            is_ruled_out(variables.schemes.as_ref().map(|list| list.contains(&scheme)));
        let protocol_out =
            is_ruled_out(variables.protocols.as_ref().map(|list| list.contains(&protocol)));
        (bandwidth > 0.0).then_some((
            (protocol_out, scheme_out),
            latency + bytes as f64 / (1e3 * bandwidth),
            scheme,
            protocol,
        ))
    });
    let best = priced.min_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)));
    let (scheme, protocol) =
        best.map_or((Scheme::Ring, VendorProtocol::Simple), |best| (best.2, best.3));
    let per_channel = match (scheme, protocol) {
        (Scheme::Ring, VendorProtocol::Ll) => 4096 * u64::from(shape.ranks),
        (_, VendorProtocol::Ll) => 4096,
        (_, VendorProtocol::Ll128) => 5120,
        (_, VendorProtocol::Simple) => 32_768,
    };
    let most = if scheme.reduces_in_nvswitch(shape) { shape.nvls_channels } else { shape.channels };
    let mut channels = (bytes / per_channel).clamp(1, most.into());
    if let granule @ 1.. = u64::from(profile.release.share_elements) {
        let elements = bytes / operation.data_type.bytes();
        channels =
            elements.div_ceil(elements.div_ceil(channels).next_multiple_of(granule).max(1)).max(1);
    }
    Choice { scheme, protocol, channels: channels as u32 }
}

/// Microseconds, and GB/s of algorithm bandwidth; `None` where the pair does not apply.
fn estimate(
    profile: &Profile,
    shape: &Shape,
    operation: &Operation,
    scheme: Scheme,
    protocol: VendorProtocol,
) -> Option<(f64, f64)> {
    let estimates = &Data::get().estimates;
    let caps = shape.generation;
    let release = profile.release;
    let index = protocol as usize;
    let [ranks, nodes, per_node, searched] =
        [shape.ranks, shape.nodes, shape.per_node, shape.searched].map(f64::from);
    let collective = operation.collective;
    let bytes = operation.size(shape.ranks);
    let raw = shape.bandwidth;
    let reduces_all = matches!(collective, Collective::AllReduce | Collective::Barrier);
    let scale = shape.nodes.min(3) as usize - 1;
    let is_near = matches!(shape.local, Local::Nvlink | Local::SameGpu);
    let is_forced =
        profile.variables.protocols.as_ref().is_some_and(|list| list == &[VendorProtocol::Ll128]);
    let is_safe = is_near && (shape.nodes == 1 || profile.network.cluster.network.kind.gpudirect);
    if protocol == VendorProtocol::Ll128 && (release.ll128_bytes == 0 || !is_safe && !is_forced) {
        return None;
    }
    let table = if scheme == Scheme::Tree { &estimates.tree } else { &estimates.ring };
    let intra = if is_near { table.nvlink[index] } else { table.pcie[index] };
    let inter =
        if shape.per_node == 1 { estimates.tree.network[index] } else { table.network[index] };
    // Simple also pays the stated latency for its flush.
    let stated = 1e6 * profile.network.cluster.network.kind.stated_latency;
    let inter = inter + if protocol == VendorProtocol::Simple { 2.0 * stated } else { stated };
    let depth = f64::from(shape.nodes.ilog2());
    // Across nodes the cap follows the host's processor, taken here to be a recent one.
    let ll_cap = if shape.nodes > 1 {
        Data::get().generation("sm80").ll[scale].max(caps.ll[scale] / 2.0)
    } else {
        caps.ll[0]
    };
    let suits_a_switch = protocol == VendorProtocol::Simple
        && reduces_all
        && shape.per_node <= MAX_PEERS
        && matches!(operation.op, ReduceOp::Sum | ReduceOp::Min | ReduceOp::Max)
        && operation.data_type.bytes() > 1;
    let in_switch = suits_a_switch && shape.nvls_channels > 0;
    let switch_rate = shape.gpu.link_rate / 1e9 * caps.nvls.0 * per_node / (per_node + 1.0);

    match scheme {
        Scheme::Ring => {
            let bus =
                [(0.5 * raw).min(ll_cap), (0.92 * raw).min(searched * caps.ring_ll128), raw][index];
            let intra = if shape.nodes > 1 {
                intra.max(if protocol == VendorProtocol::Simple { 3.0 } else { 1.0 })
            } else {
                intra
            };
            let passes = if reduces_all { 2.0 } else { 1.0 };
            let (steps, crossings) = if collective.has_root() {
                (ranks, 0.0)
            } else {
                (passes * (ranks - 1.0), passes * (nodes - 1.0))
            };
            let hops = if collective.has_root() && shape.rings.nics == 1 {
                intra
            } else {
                (steps - crossings) * intra + crossings * inter
            };
            let has_plateau = reduces_all
                && shape.nodes > 1
                && protocol == VendorProtocol::Simple
                && bytes as f64 >= 64.0 * ranks * f64::from(shape.channels);
            Some((
                (table.base[index] + hops) * if has_plateau { 1.4 } else { 1.0 },
                bus * ranks / steps,
            ))
        }
        Scheme::Tree if reduces_all && release.has_tree => {
            // Two nodes send each byte once, so the links inside them are the limit.
            let raw = if shape.nodes == 2 && is_near {
                (2.0 * raw).min(shape.gpu.link_rate / 1e9)
            } else {
                raw
            };
            let searched = if shape.nodes == 2 {
                searched.max(f64::from(shape.channels) / 2.0)
            } else {
                searched
            };
            let simple = (0.92 * raw).min(searched * caps.tree[scale]);
            let payload = if shape.nodes == 1 { 7.0 / 9.0 } else { 120.0 / 128.0 };
            let bus = [
                (simple / 3.8).min(ll_cap),
                (simple * payload).min(searched * caps.tree_ll128[scale]),
                simple,
            ][index];
            let by_size = bytes
                .checked_ilog2()
                .and_then(|log| estimates.tree_by_size[index].get(log.checked_sub(6)? as usize));
            Some((
                table.base[index] + 2.0 * ((per_node - 1.0) * intra + depth * inter),
                0.5 * bus * by_size.unwrap_or(&1.0),
            ))
        }
        Scheme::Nvls if in_switch && shape.nodes == 1 && shape.per_node > 4 => {
            Some((NVLS_LATENCY, switch_rate))
        }
        Scheme::NvlsTree if in_switch && shape.nodes > 1 => {
            let network = if shape.nodes > 2 { raw / 2.0 } else { raw };
            Some((NVLS_LATENCY + 2.0 * depth * inter, switch_rate.min(network)))
        }
        Scheme::CollNet if suits_a_switch && shape.nodes > 1 && profile.uses_sharp() => {
            let local = if in_switch { switch_rate } else { 0.5 * shape.gpu.link_rate / 1e9 };
            Some((NVLS_LATENCY + inter, if is_near { local.min(raw) } else { 0.5 * raw }))
        }
        Scheme::Pat
            if release.has_pat
                && protocol == VendorProtocol::Simple
                && shape.per_node == 1
                && shape.ranks <= MAX_PAT_RANKS =>
        {
            matches!(collective, Collective::AllGather | Collective::ReduceScatter)
                .then_some((8.0 + depth * inter / 3.5 + 2.8 * ranks, 0.75 * raw))
        }
        _ => None,
    }
}
