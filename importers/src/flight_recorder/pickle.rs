//! Python's pickle as plain data. Whatever would name or call a class is refused.
//!
//! A pickle may share and nest its parts without bound, so they are kept flat and then copied out
//! under a budget. General readers copy as they go, and a small file can exhaust them.

use std::collections::HashMap;

use serde_json::Value;

const MAX_DEPTH: usize = 32;
/// Values and bytes of text that may be copied out, for each byte of the file.
const MAX_GROWTH: usize = 256;
const MAX_COPIED: usize = 1 << 27;

enum Object<'a> {
    Plain(Value),
    Text(&'a [u8]),
    Bytes(&'a [u8]),
    List(Vec<usize>),
    /// Keys and values in turn.
    Map(Vec<usize>),
}

#[derive(Default)]
struct Unpickler<'a> {
    rest: &'a [u8],
    objects: Vec<Object<'a>>,
    stack: Vec<usize>,
    marks: Vec<usize>,
    memo: HashMap<u64, usize>,
}

const CUT: &str = "the pickle is cut short";
const DAMAGED: &str = "the pickle is damaged";

impl<'a> Unpickler<'a> {
    fn take(&mut self, count: u64) -> Result<&'a [u8], &'static str> {
        self.rest.split_off(..usize::try_from(count).map_err(|_| CUT)?).ok_or(CUT)
    }

    fn number(&mut self, width: u64) -> Result<u64, &'static str> {
        Ok(self.take(width)?.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    fn counted(&mut self, width: u64) -> Result<&'a [u8], &'static str> {
        self.number(width).and_then(|count| self.take(count))
    }

    fn last(&mut self, count: usize) -> Result<Vec<usize>, &'static str> {
        Ok(self.stack.split_off(self.stack.len().checked_sub(count).ok_or(DAMAGED)?))
    }

    fn marked(&mut self) -> Result<Vec<usize>, &'static str> {
        let count = self.marks.pop().and_then(|mark| self.stack.len().checked_sub(mark));
        self.last(count.ok_or(DAMAGED)?)
    }

    fn top(&self) -> Result<usize, &'static str> {
        self.stack.last().copied().ok_or(DAMAGED)
    }

    /// Carries out one instruction, and returns the part that it makes, if any.
    fn execute(&mut self, code: u8) -> Result<Option<Object<'a>>, &'static str> {
        let width =
            |codes: [u8; 3]| [1, 4, 8][codes.iter().position(|&each| each == code).unwrap_or(0)];
        match code {
            b'N' => return Ok(Some(Object::Plain(Value::Null))),
            0x88 | 0x89 => return Ok(Some(Object::Plain((code == 0x88).into()))),
            b'K' | b'M' => {
                return Ok(Some(Object::Plain(self.number(1 + u64::from(code == b'M'))?.into())));
            }
            b'J' => return Ok(Some(Object::Plain((self.number(4)? as i32).into()))),
            b'G' => {
                return Ok(Some(Object::Plain(
                    f64::from_bits(self.number(8)?.swap_bytes()).into(),
                )));
            }
            0x8a => {
                let bytes = self.counted(1)?;
                let sign = bytes.last().map_or(0, |&last| i64::from(last as i8) >> 8);
                return Ok(Some(Object::Plain(
                    bytes.iter().rfold(sign, |number, &byte| number << 8 | i64::from(byte)).into(),
                )));
            }
            0x8c | b'X' | 0x8d => {
                return Ok(Some(Object::Text(self.counted(width([0x8c, b'X', 0x8d]))?)));
            }
            b'C' | b'B' | 0x8e => {
                return Ok(Some(Object::Bytes(self.counted(width([b'C', b'B', 0x8e]))?)));
            }
            b'}' => return Ok(Some(Object::Map(Vec::new()))),
            b']' | b')' => return Ok(Some(Object::List(Vec::new()))),
            b't' | b'l' => return Ok(Some(Object::List(self.marked()?))),
            0x85..=0x87 => return Ok(Some(Object::List(self.last(usize::from(code - 0x84))?))),
            0x80 => drop(self.take(1)?),
            0x95 => drop(self.take(8)?),
            b'(' => self.marks.push(self.stack.len()),
            b'q' | b'r' | 0x94 => {
                let key = if code == 0x94 {
                    self.memo.len() as u64
                } else {
                    self.number(width([b'q', b'r', 0]))?
                };
                self.memo.insert(key, self.top()?);
            }
            b'h' | b'j' => {
                let key = self.number(width([b'h', b'j', 0]))?;
                self.stack.push(*self.memo.get(&key).ok_or(DAMAGED)?);
            }
            b'a' | b's' | b'e' | b'u' => {
                let items = if b"eu".contains(&code) {
                    self.marked()?
                } else {
                    self.last(1 + usize::from(code == b's'))?
                };
                let top = self.top()?;
                let (Object::List(all) | Object::Map(all)) = &mut self.objects[top] else {
                    return Err(DAMAGED);
                };
                all.extend(items);
            }
            b'c' | 0x93 | b'R' | b'b' | b'i' | b'o' | 0x81 | 0x92 => {
                return Err(
                    "the pickle names or calls Python code, which is never run; a dump holds only plain data",
                );
            }
            _ => return Err(DAMAGED),
        }
        Ok(None)
    }

    fn copy(
        &self,
        at: usize,
        depth: usize,
        budget: &mut usize,
        shortening: Shortening,
    ) -> Result<Value, &'static str> {
        let cost = if let Object::Text(bytes) = self.objects[at] { bytes.len() + 16 } else { 16 };
        *budget = budget
            .checked_sub(cost)
            .filter(|_| depth < MAX_DEPTH)
            .ok_or("the pickle nests or repeats its parts beyond the limit")?;
        let mut copy = |&at: &usize| self.copy(at, depth + 1, budget, shortening);
        Ok(match &self.objects[at] {
            Object::Plain(value) => value.clone(),
            Object::Text(bytes) => String::from_utf8_lossy(bytes).into(),
            Object::Bytes(_) => Value::Null,
            Object::List(items) => Value::Array(items.iter().map(copy).collect::<Result<_, _>>()?),
            Object::Map(items) => {
                let mut map = serde_json::Map::new();
                for [key, value] in items.as_chunks().0 {
                    let key = copy(key)
                        .map(|key| key.as_str().map_or_else(|| key.to_string(), String::from))?;
                    let value = match &self.objects[*value] {
                        Object::List(items) if key == shortening.key => {
                            let mut items = items.iter().map(&mut copy);
                            let kept =
                                items.find(|item| item.as_ref().map_or(true, shortening.is_kept));
                            Value::Array(kept.into_iter().collect::<Result<_, _>>()?)
                        }
                        _ => copy(value)?,
                    };
                    map.insert(key, value);
                }
                Value::Object(map)
            }
        })
    }
}

/// Of each list under `key`, only the first item that `is_kept` accepts is copied out.
#[derive(Clone, Copy)]
pub struct Shortening {
    pub key: &'static str,
    pub is_kept: fn(&Value) -> bool,
}

/// Bytes that were pickled a second time are read too.
pub fn read(mut bytes: &[u8], shortening: Shortening) -> Result<Value, &'static str> {
    for _ in 0..2 {
        let mut unpickler = Unpickler { rest: bytes, ..Unpickler::default() };
        loop {
            let code = unpickler.take(1)?[0];
            if code == b'.' {
                break;
            }
            if let Some(part) = unpickler.execute(code)? {
                unpickler.stack.push(unpickler.objects.len());
                unpickler.objects.push(part);
            }
        }
        let top = unpickler.top()?;
        let mut budget = MAX_COPIED.min(MAX_GROWTH * bytes.len());
        match unpickler.objects[top] {
            Object::Bytes(inner) => bytes = inner,
            _ => return unpickler.copy(top, 0, &mut budget, shortening),
        }
    }
    Err(DAMAGED)
}
