//! Looks a model's keys up as `transformers` does: in its config, and then in its type's defaults.

use crate::document::{Node, Read, Value};

/// Under these keys a multimodal model keeps its language model's config.
const NESTED: [&str; 3] = ["text_config", "llm_config", "language_config"];

/// A config, of which most keys mean nothing here.
pub struct Config<'a> {
    /// The whole file.
    pub outer: &'a Node,
    /// The language model's part of it.
    pub own: &'a Node,
    pub model_type: Option<&'a str>,
    /// The type's entry in `model_types.yaml`.
    defaults: Option<Node>,
}

/// The value of a key, even if it is `null`.
fn entry<'a>(map: &'a Node, name: &str) -> Option<&'a Node> {
    let entries = map.entries().ok()?;
    entries.iter().find(|(key, _)| key.is(name)).map(|(_, value)| value)
}

fn is_set(node: &Node) -> bool {
    !matches!(node.value, Value::Nothing) && !node.is("auto")
}

/// The value of the first of these keys that is set.
pub fn first<'a>(map: &'a Node, names: &[&str]) -> Option<&'a Node> {
    names.iter().filter_map(|name| entry(map, name)).find(|node| is_set(node))
}

impl<'a> Config<'a> {
    pub fn new(outer: &'a Node) -> Read<Self> {
        let own = first(outer, &NESTED).unwrap_or(outer);
        own.entries()?;
        let named = first(own, &["model_type"]).or(first(outer, &["model_type"]));
        let model_type = named.map(Node::text).transpose()?;
        let types = crate::read::presets(include_str!("../../../data/model_types.yaml"));
        let defaults = model_type.and_then(|model_type| {
            let name = model_type.to_lowercase();
            let of_text = format!("{name}_text");
            types.into_iter().find(|(known, _)| *known == name || *known == of_text)
        });
        Ok(Self { outer, own, model_type, defaults: defaults.map(|(_, defaults)| defaults) })
    }

    pub fn is_known(&self) -> bool {
        self.defaults.is_some()
    }

    pub fn is_nested(&self) -> bool {
        !std::ptr::eq(self.outer, self.own)
    }

    /// Whether the type has a feature that its configs do not state.
    pub fn has(&self, feature: &str) -> bool {
        let features = self.defaults.as_ref().and_then(|defaults| entry(defaults, "features"));
        let features = features.and_then(|features| features.list().ok()).unwrap_or_default();
        features.iter().any(|known| known.is(feature))
    }

    /// `names` are what different types call one key. A `null` in the config hides the default.
    pub fn get(&self, names: &[&str]) -> Option<&Node> {
        let is_stated = names.iter().any(|name| entry(self.own, name).is_some());
        first(if is_stated { self.own } else { self.defaults.as_ref()? }, names)
    }

    /// For keys that a multimodal model may keep outside its language model's part.
    pub fn get_anywhere(&self, name: &str) -> Option<&Node> {
        first(self.own, &[name]).or(first(self.outer, &[name])).or(self.get(&[name]))
    }

    pub fn number(&self, names: &[&str], most: u64) -> Read<Option<u64>> {
        self.get(names).map(|node| node.number(0, most)).transpose()
    }

    /// Configs write 0 for a part that the model lacks.
    pub fn optional(&self, names: &[&str], most: u64) -> Read<Option<u64>> {
        Ok(self.number(names, most)?.filter(|&number| number > 0))
    }

    pub fn required(&self, names: &[&str], most: u64) -> Read<u64> {
        self.optional(names, most)?
            .ok_or_else(|| self.own.error(format!("the model's config has no `{}`", names[0])))
    }

    pub fn truth(&self, name: &str) -> Read<Option<bool>> {
        self.get(&[name]).map(Node::truth).transpose()
    }

    /// Whether a list of layers' numbers has this one, if there is such a list.
    pub fn lists(&self, name: &str, layer: u64) -> Read<Option<bool>> {
        let Some(list) = self.get(&[name]) else { return Ok(None) };
        let numbers = list.list()?.iter().map(|node| node.number(0, u64::MAX));
        Ok(Some(numbers.collect::<Read<Vec<_>>>()?.contains(&layer)))
    }

    /// A layer's item in a list that has one for each.
    pub fn of_layer(&self, names: &[&str], layer: u64) -> Read<Option<&Node>> {
        let Some(node) = self.get(names) else { return Ok(None) };
        let items = node.list()?;
        let too_short =
            || node.error(format!("this lists {} layers, and the model has more", items.len()));
        items.get(layer as usize).map(Some).ok_or_else(too_short)
    }
}
