//! Streams and graphs that the host keeps: queues of commands, which whichever thread polls them
//! starts and ends. A thread that keeps polling in vain also runs the other streams.

use std::cell::Cell;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use parking_lot::{Mutex, RwLock};
use ringwright_engine::hal::{BenchOp, GraphId, StreamId};
use ringwright_os::{Backoff, note_work};
use ringwright_types::{Address, Error, Result, require};

use crate::host;

/// Commands that may be queued on a stream before a further one waits, as on a GPU.
const QUEUE_DEPTH: u64 = 1024;
/// Fruitless polls after which a thread helps the other streams.
const POLLS_PER_HELP: u32 = 64;

/// Does one stream's work on memory, a piece at a time. No method waits.
pub trait Worker: Send {
    type Launch: Clone + Send + Sync;

    fn launch(&mut self, launch: Self::Launch);
    fn copy(&mut self, from: Address, to: Address, bytes: u64);
    /// Takes the fields of [`Instrument::Verify`], in their order.
    fn verify(&mut self, fields: [u64; 5]);
    /// Goes on with the last of those, and returns its outcome once it is over.
    fn proceed(&mut self) -> Option<Result<()>>;
}

enum Command<W: Worker> {
    Launch(W::Launch),
    Instrument(BenchOp),
    /// Waits until another stream has finished this many commands.
    After(Arc<Stream<W>>, u64),
}

enum Current<W: Worker> {
    Work,
    Until(Instant),
    After(Arc<Stream<W>>, u64),
}

struct Stream<W: Worker> {
    queue: Mutex<VecDeque<Command<W>>>,
    running: Mutex<(W, Option<Current<W>>)>,
    submitted: AtomicU64,
    finished: AtomicU64,
    capture: Mutex<Option<Vec<Command<W>>>>,
    /// The first since the stream was last seen idle.
    failure: Mutex<Option<Error>>,
}

pub struct Queues<W: Worker> {
    epoch: Instant,
    next_id: AtomicU64,
    streams: RwLock<BTreeMap<u64, Arc<Stream<W>>>>,
    graphs: Mutex<BTreeMap<u64, Arc<[Command<W>]>>>,
}

impl<W: Worker> Command<W> {
    fn again(&self) -> Self {
        match self {
            Self::Launch(launch) => Self::Launch(launch.clone()),
            Self::Instrument(instrument) => Self::Instrument(*instrument),
            Self::After(stream, count) => Self::After(stream.clone(), *count),
        }
    }

    fn start(self, worker: &mut W, epoch: Instant) -> Current<W> {
        let clock = |total, sign: u64| {
            let now = epoch.elapsed().as_nanos() as u64;
            host::word(total).fetch_add(now.wrapping_mul(sign), Ordering::Relaxed);
        };
        match self {
            Self::Launch(launch) => worker.launch(launch),
            Self::After(stream, count) => return Current::After(stream, count),
            Self::Instrument(BenchOp::Delay(time)) => {
                return Current::Until(Instant::now() + time);
            }
            Self::Instrument(BenchOp::Copy { from, to, bytes }) => worker.copy(from, to, bytes),
            Self::Instrument(BenchOp::StartClock(total)) => clock(total, u64::MAX),
            Self::Instrument(BenchOp::StopClock(total)) => clock(total, 1),
            Self::Instrument(BenchOp::Verify {
                actual,
                expected,
                elements,
                element_bytes,
                wrong,
            }) => {
                worker.verify([actual, expected, elements, element_bytes, wrong]);
            }
        }
        Current::Work
    }
}

impl<W: Worker> Stream<W> {
    fn submit(&self, command: Command<W>) {
        if let Some(graph) = self.capture.lock().as_mut() {
            return graph.push(command);
        }
        let mut queue = self.queue.lock();
        queue.push_back(command);
        self.submitted.fetch_add(1, Ordering::Release);
    }

    fn backlog(&self) -> u64 {
        self.submitted.load(Ordering::Acquire).saturating_sub(self.finished.load(Ordering::Acquire))
    }

    /// Runs commands until one has to wait. Does nothing if another thread is running them.
    fn advance(&self, epoch: Instant) {
        let Some(mut running) = self.running.try_lock() else { return };
        let (worker, current) = &mut *running;
        loop {
            if current.is_none() {
                let Some(command) = self.queue.lock().pop_front() else { return };
                *current = Some(command.start(worker, epoch));
            }
            match current {
                Some(Current::Until(end)) if Instant::now() < *end => return,
                Some(Current::After(stream, count))
                    if stream.finished.load(Ordering::Acquire) < *count =>
                {
                    return;
                }
                Some(Current::Work) => match worker.proceed() {
                    None => return,
                    Some(Ok(())) => {}
                    Some(Err(error)) => _ = self.failure.lock().get_or_insert(error),
                },
                _ => {}
            }
            *current = None;
            note_work();
            self.finished.fetch_add(1, Ordering::Release);
        }
    }
}

impl<W: Worker> Queues<W> {
    pub fn new() -> Self {
        let (next_id, streams, graphs) = Default::default();
        Self { epoch: Instant::now(), next_id, streams, graphs }
    }

    fn stream(&self, id: StreamId) -> Result<Arc<Stream<W>>> {
        self.streams
            .read()
            .get(&id.0)
            .cloned()
            .ok_or_else(|| Error::Invalid("no such stream".into()))
    }

    fn drive(&self, stream: &Stream<W>) {
        thread_local!(static FRUITLESS: Cell<u32> = const { Cell::new(0) });
        stream.advance(self.epoch);
        FRUITLESS.set(if stream.backlog() == 0 { 0 } else { FRUITLESS.get() + 1 });
        if FRUITLESS.get() >= POLLS_PER_HELP {
            FRUITLESS.set(POLLS_PER_HELP - 4);
            self.advance_all();
        }
    }

    fn submit(&self, id: StreamId, commands: impl IntoIterator<Item = Command<W>>) -> Result<()> {
        let (stream, mut backoff) = (self.stream(id)?, Backoff::default());
        while stream.backlog() >= QUEUE_DEPTH {
            self.drive(&stream);
            backoff.pause();
        }
        commands.into_iter().for_each(|command| stream.submit(command));
        stream.advance(self.epoch);
        Ok(())
    }

    /// Returns whether any stream had something to do.
    pub fn advance_all(&self) -> bool {
        let streams: Vec<_> =
            self.streams.read().values().filter(|each| each.backlog() > 0).cloned().collect();
        streams.iter().for_each(|stream| stream.advance(self.epoch));
        !streams.is_empty()
    }

    pub fn create_stream(&self, worker: W) -> StreamId {
        let (queue, submitted, finished, capture, failure) = Default::default();
        let stream = Stream {
            queue,
            running: Mutex::new((worker, None)),
            submitted,
            finished,
            capture,
            failure,
        };
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        self.streams.write().insert(id, Arc::new(stream));
        StreamId(id)
    }

    pub fn destroy_stream(&self, stream: StreamId) {
        self.streams.write().remove(&stream.0);
    }

    /// Lets `work` have the stream's worker if it has nothing to do, and returns whether `work` is done.
    pub fn do_at_once(&self, stream: StreamId, work: impl FnOnce(&mut W) -> bool) -> bool {
        let streams = self.streams.read();
        let idle = streams
            .get(&stream.0)
            .filter(|each| each.backlog() == 0 && each.capture.lock().is_none());
        idle.and_then(|stream| stream.running.try_lock())
            .is_some_and(|mut running| work(&mut running.0))
    }

    pub fn launch(&self, stream: StreamId, launch: W::Launch) -> Result<()> {
        self.submit(stream, [Command::Launch(launch)])
    }

    pub fn enqueue_bench_op(&self, stream: StreamId, instrument: BenchOp) -> Result<()> {
        self.submit(stream, [Command::Instrument(instrument)])
    }

    pub fn stream_wait_stream(&self, earlier: StreamId, later: StreamId) -> Result<()> {
        let earlier = self.stream(earlier)?;
        let count = earlier.submitted.load(Ordering::Acquire);
        self.submit(later, [Command::After(earlier, count)])
    }

    /// A failure is reported once, when nothing runs any more.
    pub fn poll(&self, stream: StreamId) -> Result<bool> {
        let stream = self.stream(stream)?;
        self.drive(&stream);
        if stream.backlog() > 0 {
            Ok(false)
        } else {
            stream.failure.lock().take().map_or(Ok(true), Err)
        }
    }

    pub fn begin_capture(&self, stream: StreamId) -> Result<()> {
        require!(!self.is_capturing(stream), "the stream is already being captured");
        *self.stream(stream)?.capture.lock() = Some(Vec::new());
        Ok(())
    }

    pub fn is_capturing(&self, stream: StreamId) -> bool {
        self.stream(stream).is_ok_and(|stream| stream.capture.lock().is_some())
    }

    pub fn end_capture(&self, stream: StreamId) -> Result<GraphId> {
        let commands = self.stream(stream)?.capture.lock().take();
        let commands =
            commands.ok_or_else(|| Error::Invalid("the stream is not being captured".into()))?;
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        self.graphs.lock().insert(id, commands.into());
        Ok(GraphId(id))
    }

    pub fn replay(&self, graph: GraphId, stream: StreamId) -> Result<()> {
        let commands = self.graphs.lock().get(&graph.0).cloned();
        let commands = commands.ok_or_else(|| Error::Invalid("no such graph".into()))?;
        self.submit(stream, commands.iter().map(Command::again))
    }

    pub fn destroy_graph(&self, graph: GraphId) {
        self.graphs.lock().remove(&graph.0);
    }
}
