//! The file from which `watch` makes its report and its scenario.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{LazyLock, Once};
use std::time::Duration;

use parking_lot::Mutex;
use ringwright_os::{machine, process};
use ringwright_telemetry::snapshot::CallState;
use ringwright_telemetry::trace::{CALLS_VARIABLE, Called, Event, FOLDER_VARIABLE, Joined, Line};

use crate::allocations::{self, Account};
use crate::calls::Call;
use crate::communicators::{self, Identity, Listed};
use crate::plugin::{guarded, warn};
use crate::sampler;

/// The ring holds the calls of this long at 100,000 a second.
const INTERVAL_WITH_CALLS: Duration = Duration::from_millis(10);
const INTERVAL: Duration = Duration::from_millis(100);

/// How far a communicator has been written.
struct Written {
    last_call: u64,
    bytes: u64,
    has_left: bool,
}

struct CallLog {
    file: File,
    writes_calls: bool,
    written: HashMap<Account, Written>,
    has_lost_calls: bool,
}

static CALL_LOG: Mutex<Option<CallLog>> = Mutex::new(None);
static OWNER: LazyLock<u32> = LazyLock::new(std::process::id);

fn joined(identity: &Identity) -> Event {
    let gpu = identity.gpu.clone().unwrap_or_default();
    let name = sampler::name_of(identity);
    Event::Joined(Joined {
        name: if identity.origin.is_empty() {
            name
        } else {
            format!("{name} from {}", identity.origin)
        },
        members: vec![0; identity.ranks as usize],
        place: Some(identity.rank),
        transport: String::new(),
        bytes: 0,
        library_bytes: 0,
        device: gpu.name,
        device_bytes: gpu.memory_bytes,
        nodes: identity.nodes,
        ranks_per_device: 1,
    })
}

fn called(batch: &[Call]) -> Event {
    let of_call = |call: &Call| Called {
        operation: call.shape.operation(),
        transfer: call.shape.is_send().map(|is_send| (is_send, call.shape.peer)),
    };
    Event::Called { stream: 0, calls: batch.iter().map(of_call).collect() }
}

impl CallLog {
    /// A launch that is being enqueued is left for the next time, unless this is the last.
    fn write(&mut self, is_last: bool) -> std::io::Result<()> {
        let list = communicators::list();
        let mut bytes = HashMap::<Account, u64>::new();
        for block in allocations::blocks().iter().filter(|block| !block.is_on_host) {
            *bytes.entry(block.account).or_default() += block.bytes;
        }
        let mut earlier = std::mem::take(&mut self.written);
        // By the launch that each event follows or is.
        let mut lines = BTreeMap::<(u64, bool), Vec<Line>>::new();
        for (Listed { identity, is_destroyed, .. }, rank) in
            list.iter().zip(communicators::world_ranks(&list))
        {
            let mut add = |order, event| {
                lines.entry(order).or_default().push(Line {
                    rank,
                    group: format!("{:x}", identity.id),
                    event,
                })
            };
            let mut written = earlier.remove(&identity.account).unwrap_or_else(|| {
                add((identity.after_launch, true), joined(identity));
                Written { last_call: identity.after_call, bytes: 0, has_left: false }
            });
            let own = &identity.communicator().calls;
            let calls = if self.writes_calls { own.after(written.last_call) } else { Vec::new() };
            let is_whole = |batch: &&[Call]| {
                is_last
                    || *is_destroyed
                    || batch[0].state != CallState::Queued
                    || batch[0].launch < own.launch.load(Relaxed)
            };
            for batch in calls.chunk_by(|a, b| a.launch == b.launch).take_while(is_whole) {
                self.has_lost_calls |= batch[0].number > written.last_call + 1;
                written.last_call = batch[batch.len() - 1].number;
                add((batch[0].launch, false), called(batch));
            }
            let held = bytes.get(&identity.account).copied().unwrap_or(0);
            if std::mem::replace(&mut written.bytes, held) < held {
                let on_same_gpu = list.iter().filter(|other| other.identity.gpu == identity.gpu);
                let library_bytes =
                    on_same_gpu.filter_map(|other| bytes.get(&other.identity.account)).sum();
                add((u64::MAX, false), Event::Memory { bytes: held, library_bytes });
            }
            if *is_destroyed && !std::mem::replace(&mut written.has_left, true) {
                add((own.launch.load(Relaxed).max(identity.after_launch), true), Event::Left);
            }
            self.written.insert(identity.account, written);
        }
        let text = lines
            .values()
            .flatten()
            .map(|line| serde_json::to_string(line).unwrap_or_default() + "\n");
        self.file.write_all(String::from_iter(text).as_bytes())
    }
}

/// Returns whether the log goes on.
fn write(is_last: bool) -> bool {
    let Some(mut guard) = CALL_LOG.try_lock_for(Duration::from_secs(1)) else { return true };
    let Some(log) = &mut *guard else { return false };
    let written = guarded(|| log.write(is_last));
    if let Some(Err(error)) = &written {
        warn(format_args!("the record of this process's calls ends here: {error}"));
    }
    if is_last && log.has_lost_calls {
        warn(format_args!(
            "calls came faster than they could be recorded, so the scenario lacks some"
        ));
    }
    guard.take_if(|_| is_last || !matches!(written, Some(Ok(())))).is_none()
}

extern "C" fn at_exit() {
    if *OWNER == std::process::id() {
        write(true);
    }
}

/// Starts to write if the folder's variable is set. A second call does nothing.
pub fn start() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        let name = format!("{}-{:x}.jsonl", *OWNER, machine::unique_process_id());
        let file = std::env::var_os(FOLDER_VARIABLE)
            .and_then(|folder| File::create(Path::new(&folder).join(name)).ok());
        let Some(file) = file else { return };
        let writes_calls = std::env::var_os(CALLS_VARIABLE).is_some();
        *CALL_LOG.lock() =
            Some(CallLog { file, writes_calls, written: HashMap::new(), has_lost_calls: false });
        process::at_exit(at_exit);
        let keep_writing = move || {
            while write(false) {
                std::thread::sleep(if writes_calls { INTERVAL_WITH_CALLS } else { INTERVAL });
            }
        };
        let _ = process::spawn_without_signals("ringwright-log", keep_writing);
    });
}
