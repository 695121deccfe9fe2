//! Graphs of this device's own streams, from capture to replay.
//!
//! Making a graph executable may allocate, and the driver then waits for all of the process's work.
//! Where that work waits for another process, it is put off until the first replay, which may wait
//! for earlier calls like any launch.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use cudarc::driver::sys;
use parking_lot::Mutex;
use ringwright_engine::hal::{GraphId, StreamId};
use ringwright_types::{Error, Result};

use super::driver::{Shared, call, fetch};
use super::{Gpu, StreamActivity, raw, throttle};

#[derive(Clone, Copy)]
enum Graph {
    Captured(Shared<sys::CUgraph_st>),
    Executable(Shared<sys::CUgraphExec_st>),
}

#[derive(Default)]
pub struct Graphs {
    live: Mutex<HashMap<u64, Arc<Mutex<Graph>>>>,
    next_id: AtomicU64,
    waits_for_processes: AtomicBool,
}

impl Graphs {
    pub fn note_wait_for_processes(&self) {
        self.waits_for_processes.store(true, Ordering::Relaxed);
    }
}

impl Gpu {
    pub(super) fn keep_capture(&self, stream: StreamId) -> Result<GraphId> {
        let end = |graph| call!(self.driver, cuStreamEndCapture(raw(stream), graph));
        let graph = Graph::Captured(Shared(self.submit(|| super::status::with_result(end))?));
        let id = GraphId(self.graphs.next_id.fetch_add(1, Ordering::Relaxed));
        self.graphs.live.lock().insert(id.0, Arc::new(Mutex::new(graph)));
        let can_block = self.graphs.waits_for_processes.load(Ordering::Relaxed)
            && self.with_activity(|activity| activity) == Some(StreamActivity::Running);
        if !can_block {
            self.executable(id).inspect_err(|_| self.discard_graph(id))?;
        }
        Ok(id)
    }

    pub(super) fn launch_graph(&self, id: GraphId, stream: StreamId) -> Result<()> {
        let executable = self.executable(id)?;
        self.enqueue(stream, throttle::GRAPH, |stream| {
            call!(self.driver, cuGraphLaunch(executable, stream))
        })
    }

    pub(super) fn discard_graph(&self, id: GraphId) {
        let Some(graph) = self.graphs.live.lock().remove(&id.0) else { return };
        let _ = self.submit(|| match *graph.lock() {
            Graph::Captured(captured) => call!(self.driver, cuGraphDestroy(captured.0)),
            Graph::Executable(executable) => call!(self.driver, cuGraphExecDestroy(executable.0)),
        });
    }

    fn executable(&self, id: GraphId) -> Result<sys::CUgraphExec> {
        let graph = self.graphs.live.lock().get(&id.0).cloned();
        let graph = graph.ok_or_else(|| Error::Invalid("no such graph".into()))?;
        let mut graph = graph.lock();
        let captured = match *graph {
            Graph::Captured(captured) => captured.0,
            Graph::Executable(executable) => return Ok(executable.0),
        };
        self.submit(|| {
            let executable = fetch!(self.driver, cuGraphInstantiateWithFlags(captured, 0))?;
            *graph = Graph::Executable(Shared(executable));
            call!(self.driver, cuGraphDestroy(captured))?;
            // An upload that is queued behind a waiting kernel holds up the making of later graphs.
            self.service(|service| call!(self.driver, cuGraphUpload(executable, service)))?;
            Ok(executable)
        })
    }
}
