//! What is being looked at, and how playback moves on.

use std::time::Duration;

use ratatui::layout::Rect;
use ringwright_telemetry::snapshot::Snapshot;

use crate::history::History;
use crate::page::{Key, Settings};
use crate::views::View;

const FRAMES_A_SECOND: f64 = 10.0;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Source {
    Recorded,
    Live,
    /// It was live, and no more is coming.
    Ended,
}

/// What a click on some part of the screen means.
#[derive(Clone)]
pub(crate) enum Target {
    Tab(View),
    Row(usize),
    Number(u32),
    SeekBar,
}

pub struct App {
    pub(crate) history: History,
    pub(crate) source: Source,
    /// In frames; the fraction is how far playback has come towards the next.
    pub(crate) position: f64,
    pub(crate) is_playing: bool,
    /// Powers of two.
    pub(crate) speed: i32,
    pub(crate) view: View,
    pub(crate) settings: [Settings; View::ALL.len()],
    pub(crate) is_typing: bool,
    pub(crate) shows_help: bool,
    /// As last drawn: what can be clicked, and the selected row with whether it is open.
    pub(crate) targets: Vec<(Rect, Target)>,
    pub(crate) selected: Option<(Key, Option<bool>)>,
}

impl App {
    /// With no frame yet. It follows those that are pushed.
    pub fn live() -> Self {
        Self {
            history: History::default(),
            source: Source::Live,
            position: 0.0,
            is_playing: true,
            speed: 0,
            view: View::Memory,
            settings: Default::default(),
            is_typing: false,
            shows_help: false,
            targets: Vec::new(),
            selected: None,
        }
    }

    /// It opens at the failure if there is one, and otherwise plays from the start.
    pub fn playing(frames: impl IntoIterator<Item = Snapshot>) -> Self {
        let mut app = Self { source: Source::Recorded, ..Self::live() };
        for frame in frames {
            let _ = app.history.push(frame, 0);
        }
        if app.history.frames.last().is_some_and(|last| last.diagnosis.is_some()) {
            app.go_to_failure();
        }
        app
    }

    pub fn last_mut(&mut self) -> Option<&mut Snapshot> {
        self.history.frames.last_mut()
    }

    pub(crate) fn push(&mut self, frame: Snapshot) {
        let is_first_failure = frame.diagnosis.is_some() && self.failure().is_none();
        self.position = self.history.push(frame, self.position as usize) as f64;
        if self.is_playing {
            self.position = self.last_position();
            self.view = if is_first_failure { View::Diagnosis } else { self.view };
        }
    }

    pub(crate) fn last_position(&self) -> f64 {
        self.history.frames.len().saturating_sub(1) as f64
    }

    pub(crate) fn failure(&self) -> Option<usize> {
        self.history.frames.iter().rposition(|frame| frame.diagnosis.is_some())
    }

    pub(crate) fn go_to_failure(&mut self) {
        if let Some(position) = self.failure() {
            self.seek(position as f64);
        }
        self.view = View::Diagnosis;
    }

    pub(crate) fn seek(&mut self, position: f64) {
        self.position = position.floor().clamp(0.0, self.last_position());
        self.is_playing = false;
    }

    pub(crate) fn toggle_playing(&mut self) {
        self.is_playing = !self.is_playing;
        match self.source {
            Source::Live if self.is_playing => self.position = self.last_position(),
            _ if self.is_playing && self.position >= self.last_position() => self.position = 0.0,
            _ => {}
        }
    }

    /// Returns whether another frame is to be shown.
    pub(crate) fn pass(&mut self, time: Duration) -> bool {
        if !self.is_playing || self.source == Source::Live {
            return false;
        }
        let before = self.position as usize;
        let frames = time.as_secs_f64() * FRAMES_A_SECOND * 2f64.powi(self.speed);
        self.position = (self.position + frames).min(self.last_position());
        self.is_playing = self.position < self.last_position();
        self.position as usize != before || !self.is_playing
    }
}
