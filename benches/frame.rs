//! The time to draw a frame of 16,384 ranks, one of which holds the others up.
//!
//!     cargo bench --bench frame

use std::time::Instant;

use ringwright_runner::SimOptions;
use ringwright_scenarios::parse;
use ringwright_studies::simulate;
use ringwright_text::BadInput;
use ringwright_tui::App;
use ringwright_tui::ratatui::buffer::Buffer;
use ringwright_tui::ratatui::crossterm::event::{Event, KeyCode};
use ringwright_tui::ratatui::layout::Rect;

const SCENARIO: &str = "
cluster: { preset: dgx-h100, nodes: 2048 }
workload:
  - group: { name: tp, size: 8 }
  - repeat:
      times: 3
      steps: [ { compute: 1ms }, { all_gather: { size: 8MiB, group: tp } }, { all_reduce: { size: 64MiB } } ]
  - only: { ranks: [9000], steps: [ { compute: 1h } ] }
  - barrier
";

fn main() -> Result<(), BadInput> {
    let options = SimOptions { takes_snapshots: true, ..SimOptions::default() };
    let mut app = App::playing(simulate(&parse(SCENARIO)?, &options)?.frames);
    for (key, view) in ('1'..).zip(["memory", "channels", "topology", "timeline", "diagnosis"]) {
        app.handle(&Event::Key(KeyCode::Char(key).into()));
        let draw = |_| {
            let start = Instant::now();
            app.draw(&mut Buffer::empty(Rect::new(0, 0, 200, 50)), true);
            start.elapsed()
        };
        let mut times: Vec<_> = (0..51).map(draw).collect();
        times.sort();
        println!("{view:10} median {:.2?}, slowest {:.2?}", times[25], times[50]);
    }
    Ok(())
}
