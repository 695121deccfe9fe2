//! Jobs of several processes: on loopback, or in network namespaces that stand for machines.
#![allow(dead_code, reason = "each test file uses some of these")]

use std::io::{BufRead, BufReader, Read};
use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::Receiver;
use std::sync::{LazyLock, mpsc};
use std::time::{Duration, Instant};

/// It only ends a job that hangs. The processes share a few cores, so it grows with their number.
const DEADLINE_FOR_EACH_PROCESS: Duration = Duration::from_secs(60);
const SHAPER: &str = "root tbf burst 16k latency 1s rate";

/// Has machines use libfabric, with a provider that needs no hardware.
pub const LIBFABRIC: &[(&str, &str)] =
    &[("FI_PROVIDER", "tcp"), ("RINGWRIGHT_SOCKET_IFNAME", "eth0")];

/// Each namespace lasts as long as the process that holds it. The first is the switch's.
pub struct Machines(Vec<Child>);

fn run(mut command: Command) {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
}

fn works_in_a_namespace(script: &str) -> bool {
    let output = Command::new("unshare").args(["-Urnm", "sh", "-c", script]).output();
    output.is_ok_and(|output| output.status.success())
}

fn hold(mut command: Command, script: &str) -> Child {
    let script = format!("{script} && echo && exec cat");
    let mut holder = command
        .args(["sh", "-c", &script])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    holder.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    holder
}

impl Machines {
    pub fn can_be_made() -> bool {
        static WORKS: LazyLock<bool> = LazyLock::new(|| {
            works_in_a_namespace(
                "mount -t tmpfs none /dev/shm && ip link add name sw type bridge && ip link add type veth",
            )
        });
        *WORKS
    }

    pub fn can_be_slowed() -> bool {
        Self::can_be_made() && works_in_a_namespace(&format!("tc qdisc add dev lo {SHAPER} 1mbit"))
    }

    /// Machines have a 64 MB `/dev/shm`. Their first interface is a bridge, at an address that each
    /// of them has, so a process that calls it reaches its own machine.
    pub fn new(count: u32) -> Self {
        let mut machines = Self(Vec::new());
        if count == 1 {
            return machines;
        }
        let mut outermost = Command::new("unshare");
        outermost.arg("-Urnm");
        let switch =
            "mount -t tmpfs -o size=64m none /dev/shm && ip link add name sw up type bridge";
        machines.0.push(hold(outermost, switch));
        for machine in 1..=count as usize {
            let mut inner = machines.enter(0);
            inner.args(["unshare", "-n"]);
            let decoy = "ip link set lo up && ip link add name bridge0 up type bridge && ip addr add 172.30.0.1/24 dev bridge0";
            machines.0.push(hold(inner, decoy));
            let process = machines.0[machine].id();
            machines.ip(0, &format!("link add name port{machine} up master sw type veth peer name eth0 netns {process}"));
            machines.ip(machine, &format!("addr add 10.9.0.{machine}/24 dev eth0"));
            machines.ip(machine, "link set eth0 up");
        }
        for machine in 1..=count as usize {
            // The kernel takes up to a second to call a new link running.
            let mut command = machines.enter(machine);
            command.args([
                "timeout",
                "10",
                "sh",
                "-c",
                "until ip link show eth0 | grep -q 'state UP'; do sleep 0.01; done",
            ]);
            run(command);
        }
        machines
    }

    fn enter(&self, namespace: usize) -> Command {
        let mut command = Command::new("nsenter");
        command.args([
            "-U",
            "-n",
            "-m",
            "--preserve-credentials",
            "-t",
            &self.0[namespace].id().to_string(),
        ]);
        command
    }

    fn ip(&self, namespace: usize, arguments: &str) {
        let mut command = self.enter(namespace);
        command.arg("ip").args(arguments.split(' '));
        run(command);
    }

    /// Pulls the cable of a machine, counted from 0.
    pub fn cut(&self, machine: usize) {
        self.ip(0, &format!("link set port{} nomaster", machine + 1));
    }

    /// Limits what a machine sends to a rate such as `8mbit`.
    pub fn limit(&self, machine: usize, rate: &str) {
        let mut command = self.enter(machine + 1);
        command.args(format!("tc qdisc add dev eth0 {SHAPER} {rate}").split(' '));
        run(command);
    }

    /// Starts `program` for each rank, as `torchrun` would, with consecutive ranks on a machine.
    pub fn launch(&self, program: &Command, ranks: u32) -> Processes {
        let machines = self.0.len().saturating_sub(1);
        let (sender, lines) = mpsc::channel();
        let address = match machines {
            0 => TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string(),
            _ => "10.9.0.1:29501".into(),
        };
        let start = |rank: u32| {
            let mut command = Command::new(program.get_program());
            if machines == 0 {
                command.env("RINGWRIGHT_SOCKET_IFNAME", "=lo");
            } else {
                command = self.enter(1 + rank as usize * machines / ranks as usize);
                command.arg(program.get_program()).env_remove("RINGWRIGHT_SOCKET_IFNAME");
            }
            command
                .args(program.get_args())
                .env_remove("FI_PROVIDER")
                .env("RINGWRIGHT_SOCKET_DIR", "none");
            command.envs(program.get_envs().filter_map(|(name, value)| Some((name, value?))));
            command.envs(
                [("RANK", rank), ("WORLD_SIZE", ranks)]
                    .map(|(name, value)| (name, value.to_string())),
            );
            let mut child = command
                .env("RINGWRIGHT_ADDRESS", &address)
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()
                .unwrap();
            let output = BufReader::new(child.stdout.take().unwrap());
            let sender = sender.clone();
            std::thread::spawn(move || {
                output
                    .lines()
                    .map_while(Result::ok)
                    .try_for_each(|line| sender.send((rank, line)).ok())
            });
            child
        };
        Processes { children: (0..ranks).map(start).collect(), lines }
    }
}

impl Drop for Machines {
    fn drop(&mut self) {
        for holder in self.0.iter_mut() {
            let _ = holder.wait();
        }
    }
}

/// Those that are left are killed when this is dropped.
pub struct Processes {
    pub children: Vec<Child>,
    lines: Receiver<(u32, String)>,
}

impl Processes {
    fn deadline(&self) -> Duration {
        DEADLINE_FOR_EACH_PROCESS * self.children.len().max(3) as u32
    }

    /// The next lines that any ranks print, in the order of the ranks.
    #[track_caller]
    pub fn lines(&self, count: usize) -> Vec<(u32, String)> {
        let mut lines: Vec<_> =
            (0..count).map(|_| self.lines.recv_timeout(self.deadline()).unwrap()).collect();
        lines.sort_by_key(|line| line.0);
        lines
    }

    /// Waits for all to end, and returns their exit codes and what is left of their output.
    pub fn end(mut self) -> (Vec<Option<i32>>, String) {
        let start = Instant::now();
        while self.children.iter_mut().any(|child| child.try_wait().unwrap().is_none()) {
            assert!(start.elapsed() < self.deadline(), "the job has not ended");
            std::thread::sleep(Duration::from_millis(5));
        }
        let codes = self.children.iter_mut().map(|child| child.wait().unwrap().code()).collect();
        (codes, self.lines.iter().map(|line| line.1 + "\n").collect())
    }

    /// Like [`Self::end`], for a job that must succeed.
    #[track_caller]
    pub fn finish(self) -> String {
        let (codes, output) = self.end();
        assert!(
            codes.iter().all(|&code| code == Some(0)),
            "the ranks ended with {codes:?}\n{output}"
        );
        output
    }
}

impl Drop for Processes {
    fn drop(&mut self) {
        for child in self.children.iter_mut() {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}
