//! A config's `quantization_config`.

use ringwright_text::printable;
use ringwright_workloads::model::Quantisation;

use super::config::first;
use crate::document::{Node, Read};

/// Four bits, and an 8-bit scale for every 16 weights.
pub const NVFP4_BITS: f64 = 4.5;
/// Four bits, and an 8-bit scale for every 32 weights.
pub const MXFP4_BITS: f64 = 4.25;
/// Four bits, and a 16-bit scale for every 128 weights.
pub const INT4_BITS: f64 = 4.125;
/// Four bits, and a 32-bit scale for every 64 weights.
const BITSANDBYTES_BITS: f64 = 4.5;

/// The part that describes the weights.
fn scheme(config: &Node) -> Read<&Node> {
    let groups = first(config, &["config_groups"]).map(Node::entries).transpose()?;
    let scheme = groups.and_then(<[_]>::first).and_then(|(_, group)| first(group, &["weights"]));
    Ok(scheme.unwrap_or(config))
}

fn is_float(scheme: &Node) -> bool {
    first(scheme, &["type"]).is_some_and(|kind| kind.is("float"))
}

/// The bits of a scheme that states them, with the scale that a group of weights shares.
fn grouped_bits(scheme: &Node) -> Read<Option<f64>> {
    let Some(bits) = first(scheme, &["bits", "num_bits", "w_bit"]) else { return Ok(None) };
    let bits = bits.number(1u32, 32)?;
    // A size of -1 makes a whole row one group.
    let group = first(scheme, &["group_size", "q_group_size"]);
    let group = group.map(|size| size.number(-1, i32::MAX)).transpose()?.filter(|&size| size > 0);
    let scale_bits = if is_float(scheme) { 8.0 } else { 16.0 };
    Ok(Some(f64::from(bits) + group.map_or(0.0, |size| scale_bits / f64::from(size))))
}

fn bits(config: &Node, method: &str) -> Read<Option<f64>> {
    if let Some(bits) = grouped_bits(scheme(config)?)? {
        return Ok(Some(bits));
    }
    let is_four_bits = first(config, &["load_in_4bit"]).map(Node::truth).transpose()?;
    Ok(match method.to_lowercase().as_str() {
        "bitsandbytes" if is_four_bits == Some(true) => Some(BITSANDBYTES_BITS),
        "fp8" | "fbgemm_fp8" | "bitsandbytes" => Some(8.0),
        "mxfp4" => Some(MXFP4_BITS),
        "nvfp4" => Some(NVFP4_BITS),
        _ => None,
    })
}

/// Whether the modules that keep their type include the whole of attention.
fn spares_attention(config: &Node) -> bool {
    let names = ["modules_to_not_convert", "ignore", "ignored_layers", "exclude_modules"];
    let spared = first(config, &names).and_then(|list| list.list().ok()).unwrap_or_default();
    spared.iter().filter_map(|pattern| pattern.text().ok()).any(|pattern| {
        let module = pattern.trim_end_matches(['*', '.']);
        module.ends_with("self_attn") || module.ends_with("self_attn.o_proj")
    })
}

pub fn read(
    config: &Node,
    has_experts: bool,
    warnings: &mut Vec<String>,
) -> Read<Option<Quantisation>> {
    config.entries()?;
    let method = first(config, &["quant_algo", "quant_method"]).map_or(Ok("?"), Node::text)?;
    let Some(bits) = bits(config, method)? else {
        warnings.push(format!(
            "the quantisation `{}` is not known, so the weights count as unquantised unless \
             `weight_dtype` is set",
            printable(method)
        ));
        return Ok(None);
    };
    let is_floating = method.to_lowercase().contains("fp") || is_float(scheme(config)?);
    let only_experts = has_experts && spares_attention(config);
    Ok(Some(Quantisation { bits, only_experts, is_floating }))
}
