//! Keys and the mouse.

use ratatui::crossterm::event::{
    Event, KeyCode, KeyEvent, KeyEventKind, KeyModifiers, MouseButton, MouseEvent, MouseEventKind,
};
use ratatui::layout::Position;

use crate::App;
use crate::app::Target;
use crate::page::Settings;
use crate::views::View;

pub const HELP: [(&str, &str); 13] = [
    ("1-5, Tab", "choose a view"),
    ("↑ ↓, k j, PgUp PgDn", "select a row"),
    ("Enter", "open or close it"),
    ("/", "filter by name, or by rank, GPU or node number"),
    ("s", "sort memory by size, name or age"),
    ("i o", "zoom the timeline in or out"),
    ("Space", "pause or play"),
    ("← →, h l", "step a frame; H and L step ten"),
    ("+ -", "play faster or slower"),
    ("Home End, g G", "the first or last frame"),
    ("f", "jump to the failure"),
    ("mouse", "tabs, rows, map cells, the bar at the top; wheel"),
    ("q, Ctrl-C", "quit"),
];
const PAGE: isize = 10;

impl App {
    /// Returns false when the user quits.
    pub fn handle(&mut self, event: &Event) -> bool {
        match *event {
            Event::Key(KeyEvent { kind: KeyEventKind::Release, .. }) => {}
            Event::Key(KeyEvent {
                code: KeyCode::Char('c'),
                modifiers: KeyModifiers::CONTROL,
                ..
            }) => return false,
            Event::Key(key) if self.is_typing => self.edit_filter(key.code),
            Event::Key(_) if self.shows_help => self.shows_help = false,
            Event::Key(KeyEvent { code: KeyCode::Char('q'), .. }) => return false,
            Event::Key(key) => self.press(key.code),
            Event::Mouse(mouse) => self.point(mouse),
            _ => {}
        }
        true
    }

    fn view_settings(&mut self) -> &mut Settings {
        &mut self.settings[self.view as usize]
    }

    fn edit_filter(&mut self, key: KeyCode) {
        self.is_typing = !matches!(key, KeyCode::Enter | KeyCode::Esc);
        let settings = self.view_settings();
        match key {
            KeyCode::Char(letter) => settings.filter.push(letter),
            KeyCode::Backspace => _ = settings.filter.pop(),
            KeyCode::Esc => settings.filter.clear(),
            _ => {}
        }
        settings.selected = 0;
    }

    fn select_by(&mut self, rows: isize) {
        let settings = self.view_settings();
        settings.selected = settings.selected.saturating_add_signed(rows);
    }

    fn toggle_selected(&mut self) {
        if let Some((key, Some(_))) = self.selected.clone() {
            let toggled = &mut self.view_settings().toggled;
            if !toggled.remove(&key) {
                toggled.insert(key);
            }
        }
    }

    fn press(&mut self, key: KeyCode) {
        use KeyCode::{
            BackTab, Char, Down, End, Enter, Esc, Home, Left, PageDown, PageUp, Right, Tab, Up,
        };
        let views = View::ALL.len();
        let view = self.view as usize;
        match key {
            Char(digit @ '1'..='5') => self.view = View::ALL[digit as usize - '1' as usize],
            Tab => self.view = View::ALL[(view + 1) % views],
            BackTab => self.view = View::ALL[(view + views - 1) % views],
            Up | Char('k') => self.select_by(-1),
            Down | Char('j') => self.select_by(1),
            PageUp => self.select_by(-PAGE),
            PageDown => self.select_by(PAGE),
            Enter => self.toggle_selected(),
            Char('/') => self.is_typing = true,
            Esc => self.view_settings().filter.clear(),
            Char('s') => self.view_settings().order += 1,
            Char('i') => self.view_settings().zoom = (self.view_settings().zoom + 1).min(40),
            Char('o') => self.view_settings().zoom = (self.view_settings().zoom - 1).max(-40),
            Char(' ') => self.toggle_playing(),
            Left | Char('h') => self.seek(self.position - 1.0),
            Right | Char('l') => self.seek(self.position + 1.0),
            Char('H') => self.seek(self.position - 10.0),
            Char('L') => self.seek(self.position + 10.0),
            Char('+' | '=') => self.speed = (self.speed + 1).min(5),
            Char('-') => self.speed = (self.speed - 1).max(-3),
            Home | Char('g') => self.seek(0.0),
            End | Char('G') => self.seek(self.last_position()),
            Char('f') => self.go_to_failure(),
            Char('?') => self.shows_help = true,
            _ => {}
        }
    }

    fn point(&mut self, MouseEvent { kind, column, row, .. }: MouseEvent) {
        let hit = self
            .targets
            .iter()
            .find(|(area, _)| area.contains(Position::new(column, row)))
            .cloned();
        let is_click = kind == MouseEventKind::Down(MouseButton::Left);
        match (kind, hit) {
            (MouseEventKind::ScrollUp, _) => self.select_by(-3),
            (MouseEventKind::ScrollDown, _) => self.select_by(3),
            (MouseEventKind::Down(_) | MouseEventKind::Drag(_), Some((area, Target::SeekBar))) => {
                self.seek(
                    f64::from(column - area.x) / f64::from(area.width.max(2) - 1)
                        * self.last_position(),
                );
            }
            (_, Some((_, Target::Tab(view)))) if is_click => self.view = view,
            (_, Some((_, Target::Number(number)))) if is_click => {
                self.view_settings().filter = number.to_string()
            }
            (_, Some((_, Target::Row(row))))
                if is_click && row == self.view_settings().selected =>
            {
                self.toggle_selected()
            }
            (_, Some((_, Target::Row(row)))) if is_click => self.view_settings().selected = row,
            _ => {}
        }
    }
}
