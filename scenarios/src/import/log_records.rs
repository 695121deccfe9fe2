//! The messages of `NCCL_DEBUG=INFO`, which start anywhere in a line and may be cut by the next.

use std::collections::HashMap;
use std::path::PathBuf;

use ringwright_telemetry::trace::Called;
use ringwright_types::operation::{Collective, NCCL_OPS, NCCL_TYPES, Operation, ReduceOp};
use ringwright_types::units::MAX_BYTES;

use crate::lines::pattern;
use crate::{BadInput, lines};

const MAX_WORKERS: usize = 1 << 20;

/// One GPU of one process.
pub struct Worker {
    pub host: String,
    pub process: u32,
    pub device: u32,
}

#[derive(Default)]
pub struct Workers {
    pub all: Vec<Worker>,
    by_number: HashMap<(u32, u32), Vec<usize>>,
}

pub struct Message<'a> {
    /// `None` for what the program has printed.
    pub worker: Option<usize>,
    pub text: &'a str,
    /// Whether another message starts before its line ends.
    pub is_cut: bool,
}

pub struct Call<'a> {
    pub called: Called,
    /// Its address, which means something only within the process.
    pub communicator: &'a str,
    pub ranks: Option<u32>,
    pub stream: Option<&'a str>,
}

impl Workers {
    /// A host's name may have the end of another's text stuck to its start.
    fn find(&mut self, host: &str, process: u32, device: u32) -> Result<usize, String> {
        let known = self.by_number.entry((process, device)).or_default();
        let is_it =
            |&&at: &&usize| host.ends_with(&self.all[at].host) || self.all[at].host.ends_with(host);
        if let Some(&at) = known.iter().find(is_it) {
            if host.len() < self.all[at].host.len() {
                self.all[at].host = host.into();
            }
            return Ok(at);
        }
        known.push(self.all.len());
        self.all.push(Worker { host: host.into(), process, device });
        match self.all.len() {
            ..=MAX_WORKERS => Ok(self.all.len() - 1),
            _ => Err(format!("the logs have more than the limit of {MAX_WORKERS} ranks")),
        }
    }

    pub fn read(
        &mut self,
        files: &[PathBuf],
        mut each: impl FnMut(Message) -> Result<(), String>,
    ) -> Result<(), BadInput> {
        let header = pattern!(
            r"([a-z0-9._-]{1,255}):([0-9]{1,9}):[0-9]+ +(?:\[([0-9]{1,4})\] +)?[nr]ccl +(?:info|call|warn) "
        );
        let mut line = |line: &str| {
            let (mut worker, mut start) = (None, 0);
            for found in header.captures_iter(line) {
                let (whole, number) = (found.get_match(), |at| {
                    found.get(at).and_then(|text| text.as_str().parse().ok())
                });
                each(Message { worker, text: &line[start..whole.start()], is_cut: true })?;
                worker = number(2)
                    .zip(number(3))
                    .map(|(process, device)| self.find(&found[1], process, device))
                    .transpose()?;
                start = whole.end();
            }
            each(Message { worker, text: &line[start..], is_cut: false })
        };
        files.iter().try_for_each(|path| lines::read(path, &mut line))
    }
}

impl<'a> Message<'a> {
    pub fn is_call(&self) -> bool {
        self.text.contains(": opcount ")
    }

    /// `None` also if the message is torn.
    pub fn call(&self) -> Option<Call<'a>> {
        let found = pattern!(
            r"^([a-z]+): opcount [0-9a-f]+ +sendbuff \S+ +recvbuff \S+ +(?:acc \S+ +)?count ([0-9]+) +datatype ([0-9]+) +op ([0-9]+) +root ([0-9]+) +comm (\S+) +(?:\[nranks=([0-9]+)\]|stream)(?: *(?:stream +)?(\S+))?"
        )
        .captures(Some(self.text).filter(|_| self.is_call())?)?;
        let (text, number) = (
            |at| found.get(at).map(|text| text.as_str()),
            |at: usize| found[at].parse::<u32>().ok(),
        );
        let data_type = *NCCL_TYPES.get(number(3)? as usize)?;
        let (op, root) =
            (NCCL_OPS.get(number(4)? as usize).copied().unwrap_or(ReduceOp::PreMulSum), number(5)?);
        let (collective, transfer) = match &found[1] {
            name @ ("send" | "recv") => (Collective::SendRecv, Some((name == "send", root))),
            name => (name.parse().ok()?, None),
        };
        let count = found[2].parse().ok().filter(|&count| count < MAX_BYTES >> 10)?;
        Some(Call {
            called: Called {
                operation: Operation::new(collective, count, data_type).with_op(op).with_root(root),
                transfer,
            },
            communicator: text(6)?,
            ranks: text(7).and_then(|ranks| ranks.parse().ok()),
            stream: text(8).filter(|_| !self.is_cut),
        })
    }
}
