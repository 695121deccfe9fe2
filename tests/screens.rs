//! The terminal interface: its views, its three sources, and the real binary in a pseudo-terminal.

mod common;

use std::io::{Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Stdio;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use common::{json, ringwright, scenario};
use portable_pty::{Child, CommandBuilder, MasterPty, PtySize, native_pty_system};
use ringwright_runner::SimOptions;
use ringwright_scenarios::load;
use ringwright_studies::simulate;
use ringwright_telemetry::snapshot::Snapshot;
use ringwright_tui::ratatui::buffer::Buffer;
use ringwright_tui::ratatui::crossterm::event::{
    Event, KeyCode, KeyModifiers, MouseButton, MouseEvent, MouseEventKind,
};
use ringwright_tui::ratatui::layout::Rect;
use ringwright_tui::ratatui::style::Color;
use ringwright_tui::{App, text_of};

const DEADLINE: Duration = Duration::from_secs(30);

fn frames(example: &str, changes: &[&str]) -> Vec<Snapshot> {
    let changes: Vec<_> = changes.iter().map(|&change| change.to_owned()).collect();
    let options = SimOptions { takes_snapshots: true, ..SimOptions::default() };
    simulate(&load(Path::new(example), &changes).unwrap(), &options).unwrap().frames
}

fn drawn(app: &mut App, width: u16, height: u16) -> Buffer {
    let mut buffer = Buffer::empty(Rect::new(0, 0, width, height));
    app.draw(&mut buffer, true);
    buffer
}

/// The screen at 80×24 after some keys.
fn after(app: &mut App, keys: &str) -> String {
    for key in keys.chars() {
        drawn(app, 80, 24);
        app.handle(&Event::Key(
            if key == '\n' { KeyCode::Enter } else { KeyCode::Char(key) }.into(),
        ));
    }
    text_of(&drawn(app, 80, 24))
}

#[test]
fn each_view_tells_its_part() {
    let mut leak = App::playing(frames("leaked-groups", &[]));
    insta::assert_snapshot!("diagnosis", after(&mut leak, ""));
    insta::assert_snapshot!("memory", after(&mut leak, "1"));
    let mut race =
        App::playing(frames("nonblocking-race", &["faults=[{ kill: { rank: 1, at: 7ms } }]"]));
    insta::assert_snapshot!("channels", after(&mut race, "2j\n"));
    insta::assert_snapshot!("timeline", after(&mut race, "4"));
    let mut slow = App::playing(frames("slow-nic", &["cluster.nodes=64"]));
    insta::assert_snapshot!("topology", after(&mut slow, "3Ghhh"));
    insta::assert_snapshot!("help", after(&mut slow, "?"));
}

#[test]
fn a_click_on_the_map_leads_to_the_outlier() {
    let steps = "workload=[{ only: { ranks: [333], steps: [{ compute: 1h }] } }, barrier]";
    let mut app = App::playing(frames("two-nodes", &["cluster.nodes=64", steps]));
    let screen = after(&mut app, "2");
    let mut map = (0..).zip(screen.lines()).skip(4);
    let (row, column) = map.find_map(|(row, line)| Some((row, line.find('!')? as u16))).unwrap();
    let kind = MouseEventKind::Down(MouseButton::Left);
    app.handle(&Event::Mouse(MouseEvent { kind, column, row, modifiers: KeyModifiers::NONE }));
    let screen = after(&mut app, "");
    assert!(
        screen.contains("filter: 333") && screen.contains("AWAITED") && !screen.contains("rank 0 "),
        "{screen}"
    );
}

#[test]
fn any_size_any_name_and_any_index_can_be_drawn() {
    let mut frames = frames("leaked-groups", &[]);
    for frame in &mut frames {
        frame.title = "\x1b]0;title\x07\u{202e}".into();
        for each in frame.ledgers.iter_mut().flatten() {
            each.name = "\x1b[2J\u{9b}".into();
            each.bytes = u64::MAX;
        }
        for device in frame.devices.iter_mut().skip(1) {
            device.ledger = 99;
            device.capacity_bytes = 0;
        }
        frame.calls.clear();
    }
    let mut app = App::playing(frames);
    assert!(!app.summary().contains(['\x1b', '\x07', '\u{9b}', '\u{202e}']));
    for keys in ["1j\nj\n", "2", "3", "4ii", "5", "g1", "?"] {
        assert!(!after(&mut app, keys).contains(['\x1b', '\x07', '\u{9b}', '\u{202e}']));
        for (width, height) in [(0, 0), (1, 1), (13, 4), (15, 30), (200, 3), (500, 200)] {
            let mut plain = drawn(&mut app, width, height);
            app.draw(&mut plain, false);
            assert!(
                plain.content.iter().all(|cell| (cell.fg, cell.bg) == (Color::Reset, Color::Reset))
            );
        }
    }
}

#[test]
fn a_recording_opens_whole_or_up_to_its_cut() {
    let file = common::file(b"");
    ringwright(&["sim", "leaked-groups", "--record", &file]);
    assert!(json(&["top", &file], 1)["diagnosis"]["cause"].as_str().unwrap().contains("leaked"));
    let bytes = std::fs::read(&*file).unwrap();
    let cut = json(&["top", &common::file(&bytes[..bytes.len() - 100])], 0);
    assert!(cut["warnings"].to_string().contains("cut short") && cut["iteration"] == 5);
    let error_text = |bytes: &[u8]| ringwright(&["top", &common::file(bytes)]).error_text();
    assert!(error_text(b"{\"ringwright_recording\":2}\n").contains("format 2"));
    assert!(error_text(b"cluster: {}").contains("not a Ringwright recording"));
    assert!(ringwright(&["sim", "two-nodes", "--tui"]).error_text().contains("needs a terminal"));
}

#[test]
fn top_names_the_rank_that_a_live_job_waits_for() {
    let folder = tempfile::tempdir().unwrap();
    let file = scenario(
        "cluster: { gpu: h200, gpus_per_node: 3 }\nworkload:\n\
             - only: { ranks: [2], steps: [ { compute: 30s } ] }\n- all_reduce: { size: 1MiB }",
    );
    let command = |arguments: &[&str]| {
        let mut command = common::command(arguments);
        command.env("RINGWRIGHT_SOCKET_DIR", folder.path());
        command
    };
    let top = || common::Finished::from(command(&["top"]).output().unwrap());
    let mut job =
        command(&["run", &file, "--backend", "host"]).stderr(Stdio::null()).spawn().unwrap();
    let start = Instant::now();
    let seen = std::iter::repeat_with(top)
        .find(|seen| seen.status == Some(1) || start.elapsed() > DEADLINE)
        .unwrap();
    let own = std::fs::read_dir(folder.path()).unwrap().next().unwrap().unwrap().path();
    let socket = own.join(format!("{}.sock", job.id()));
    let modes = [&own, &socket].map(|path| path.metadata().unwrap().mode() & 0o777);
    // A viewer that never reads keeps no other from being served.
    let _stalled = std::os::unix::net::UnixStream::connect(&socket).unwrap();
    let again = top();
    job.kill().unwrap();
    job.wait().unwrap();
    for text in [seen.stdout, again.stdout] {
        assert!(text.contains("Rank 2 is at the root") && text.contains("(line 4)"), "{text}");
    }
    assert_eq!(modes, [0o700, 0o600]);
    assert!(top().error_text().contains("no process") && !socket.exists());
}

struct Terminal {
    master: Box<dyn MasterPty>,
    keys: Box<dyn Write>,
    child: Box<dyn Child>,
    output: mpsc::Receiver<Vec<u8>>,
    screen: vt100::Parser,
}

impl Terminal {
    fn run(arguments: &[&str]) -> Self {
        let pair = native_pty_system().openpty(PtySize::default()).unwrap();
        let mut command = CommandBuilder::new(env!("CARGO_BIN_EXE_ringwright"));
        command.args(arguments);
        let child = pair.slave.spawn_command(command).unwrap();
        let mut reader = pair.master.try_clone_reader().unwrap();
        let (sender, output) = mpsc::channel();
        let mut bytes = [0; 4096];
        std::thread::spawn(move || {
            while let Ok(count @ 1..) = reader.read(&mut bytes) {
                let _ = sender.send(bytes[..count].to_vec());
            }
        });
        let keys = pair.master.take_writer().unwrap();
        Self { master: pair.master, keys, child, output, screen: vt100::Parser::new(24, 80, 0) }
    }

    #[track_caller]
    fn expect(&mut self, keys: &str, holds: impl Fn(&vt100::Screen) -> bool) {
        self.keys.write_all(keys.as_bytes()).unwrap();
        let start = Instant::now();
        while !holds(self.screen.screen()) {
            let bytes = self.output.recv_timeout(DEADLINE.saturating_sub(start.elapsed()));
            self.screen
                .process(&bytes.unwrap_or_else(|_| panic!("{}", self.screen.screen().contents())));
        }
    }
}

fn shows(text: &str) -> impl Fn(&vt100::Screen) -> bool {
    move |screen| screen.contents().contains(text)
}

fn is_restored(screen: &vt100::Screen) -> bool {
    !screen.alternate_screen()
        && !screen.hide_cursor()
        && screen.mouse_protocol_mode() == vt100::MouseProtocolMode::None
}

#[test]
fn the_binary_follows_keys_and_resizes_and_gives_the_terminal_back() {
    let mut terminal = Terminal::run(&["sim", "leaked-groups", "--tui"]);
    terminal.expect("", shows("Out of memory, line 12"));
    terminal.expect("1", shows("GROWING"));
    terminal.expect("g", |screen| !screen.contents().contains("LEAKED"));
    terminal.expect(" ", shows("LEAKED"));
    terminal.expect("f", shows("Destroy groups"));
    terminal.screen.screen_mut().set_size(50, 200);
    terminal.master.resize(PtySize { rows: 50, cols: 200, ..PtySize::default() }).unwrap();
    terminal.expect("", |screen| screen.rows(0, 200).nth(49).unwrap().contains("? help"));
    terminal.expect("q", |screen| is_restored(screen) && screen.contents().contains("Remedy"));
    assert_eq!(terminal.child.wait().unwrap().exit_code(), 1);

    let mut terminal = Terminal::run(&["run", "decode-graph", "--backend", "host", "--tui"]);
    terminal.expect("", shows("ended"));
    let process =
        rustix::process::Pid::from_raw(terminal.child.process_id().unwrap() as i32).unwrap();
    rustix::process::kill_process(process, rustix::process::Signal::TERM).unwrap();
    terminal.expect("", is_restored);
    assert_eq!(terminal.child.wait().unwrap().signal(), Some("Terminated"));
}
