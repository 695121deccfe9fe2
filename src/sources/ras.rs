//! A running job's RAS service, which NCCL has in every process.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use ringwright_importers::ras;
use ringwright_telemetry::StallDetector;
use ringwright_telemetry::snapshot::Snapshot;
use ringwright_text::{BadInput, decode, printable};

const INTERVAL: Duration = Duration::from_secs(1);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// RAS waits this long for ranks that do not answer, in each of its stages.
const RANK_TIMEOUT_SECONDS: u32 = 2;
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Service {
    address: String,
    start: Instant,
    detector: StallDetector,
}

fn connect(address: &str) -> io::Result<TcpStream> {
    let mut last = Err(ErrorKind::NotFound.into());
    for address in address.to_socket_addrs()? {
        last = last.or_else(|_| TcpStream::connect_timeout(&address, CONNECT_TIMEOUT));
    }
    last
}

fn report(address: &str) -> io::Result<String> {
    let stream = connect(address)?;
    stream.set_read_timeout(Some(ANSWER_TIMEOUT))?;
    let mut answers = BufReader::new((&stream).take(ras::MAX_BYTES));
    for command in ["SET FORMAT json".into(), format!("TIMEOUT {RANK_TIMEOUT_SECONDS}")] {
        (&stream).write_all(format!("{command}\n").as_bytes())?;
        let mut answer = String::new();
        answers.by_ref().take(256).read_line(&mut answer)?;
        if answer.trim() != "OK" {
            let answer = answer.trim();
            return Err(io::Error::other(format!(
                "it answers {answer:?}; reports in JSON need NCCL 2.28.7"
            )));
        }
    }
    (&stream).write_all(b"STATUS\n")?;
    let mut bytes = Vec::new();
    answers.read_to_end(&mut bytes)?;
    Ok(decode(&bytes))
}

impl Service {
    pub fn new(address: &str) -> Self {
        Self { address: address.into(), start: Instant::now(), detector: StallDetector::default() }
    }

    pub fn look(&mut self) -> Result<Snapshot, BadInput> {
        let text = report(&self.address).map_err(|error| match error.kind() {
            ErrorKind::WouldBlock => "it does not answer; its process may be stopped".into(),
            _ => error.to_string(),
        });
        let fail = |cause: String| {
            BadInput(printable(&format!("NCCL's RAS at {}: {cause}", self.address)))
        };
        let mut job = text.and_then(|text| ras::snapshot(&text)).map_err(fail)?;
        job.title.clone_from(&self.address);
        job.time_us = self.start.elapsed().as_secs_f64() * 1e6;
        self.detector.diagnose(&mut job);
        job.diagnose_lost_ranks();
        job.show_inferred_waits();
        Ok(job)
    }

    /// Further looks, until the service has gone.
    pub fn follow(mut self) -> impl Iterator<Item = Snapshot> {
        std::iter::from_fn(move || {
            std::thread::sleep(INTERVAL);
            self.look().ok()
        })
    }
}
