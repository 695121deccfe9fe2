//! An XML document as a list of its elements.

use std::collections::BTreeMap;

use quick_xml::events::{BytesStart, Event};

const MAX_DEPTH: usize = 64;
const MAX_ELEMENTS: usize = 100_000;

pub struct Element {
    pub name: String,
    attributes: BTreeMap<String, String>,
    pub parent: Option<usize>,
    pub text: String,
}

impl Element {
    pub fn get(&self, name: &str) -> &str {
        self.attributes.get(name).map_or("", |value| value.trim())
    }
}

pub struct Tree(pub Vec<Element>);

fn element(start: &BytesStart, parent: Option<usize>) -> Result<Element, String> {
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let mut attributes = start.attributes();
    let pairs = attributes
        .with_checks(false)
        .map(|each| each.map(|each| (text(each.key.0), text(&each.value))));
    let attributes = pairs.collect::<Result<_, _>>().map_err(|error| error.to_string())?;
    Ok(Element { name: text(start.name().0), attributes, parent, text: String::new() })
}

impl Tree {
    /// Entities are never expanded.
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut reader = quick_xml::Reader::from_str(text);
        let mut all = Vec::new();
        let mut open = Vec::new();
        while all.is_empty() || !open.is_empty() {
            let event = reader.read_event();
            let read = &text.as_bytes()[..text.len().min(reader.buffer_position() as usize)];
            let fail = |cause: String| {
                format!("line {}: {cause}", 1 + read.iter().filter(|&&byte| byte == b'\n').count())
            };
            match event.map_err(|error| fail(error.to_string()))? {
                Event::Start(start) => {
                    all.push(element(&start, open.last().copied()).map_err(fail)?);
                    open.push(all.len() - 1);
                }
                Event::Empty(start) => {
                    all.push(element(&start, open.last().copied()).map_err(fail)?)
                }
                Event::Text(text) => {
                    if let Some(&at) = open.last() {
                        all[at].text += &String::from_utf8_lossy(&text);
                    }
                }
                Event::End(_) => drop(open.pop()),
                Event::Eof => return Err("the XML is cut short".into()),
                _ => {}
            }
            if open.len() > MAX_DEPTH || all.len() > MAX_ELEMENTS {
                return Err(format!(
                    "the XML is over the limit of {MAX_DEPTH} levels or {MAX_ELEMENTS} elements"
                ));
            }
        }
        Ok(Self(all))
    }

    pub fn named<'a>(&'a self, name: &'a str) -> impl Iterator<Item = (usize, &'a Element)> {
        self.0.iter().enumerate().filter(move |(_, element)| element.name == name)
    }

    /// From the element itself upwards.
    pub fn above(&self, at: usize, name: &str) -> Vec<usize> {
        let path = std::iter::successors(Some(at), |&at| self.0[at].parent);
        path.filter(|&at| self.0[at].name == name).collect()
    }
}
