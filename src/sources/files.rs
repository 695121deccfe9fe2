//! A recording, or a folder of dumps.

use std::fs::File;
use std::io::BufReader;
use std::path::Path;

use ringwright_runtime::watch::dump;
use ringwright_telemetry::recording::Reader;
use ringwright_telemetry::snapshot::{Diagnosis, Snapshot};
use ringwright_text::{BadInput, file_error};
use ringwright_tui::App;

/// What comes before a cut or a damaged line is kept.
pub fn recording(path: &Path) -> Result<App, BadInput> {
    let reader = File::open(path).and_then(|file| Reader::new(BufReader::new(file)));
    let mut error = None;
    let frames = reader
        .map_err(|error| file_error(path, error))?
        .map_while(|frame| frame.map_err(|cause| error = Some(cause)).ok());
    let mut app = App::playing(frames);
    match (app.last_mut(), error) {
        (None, Some(error)) => return Err(file_error(path, error)),
        (None, None) => return Err(file_error(path, "it holds no snapshot")),
        (Some(last), Some(error)) => {
            last.warnings.push(format!("the recording ends early: {error}"))
        }
        _ => {}
    }
    Ok(app)
}

/// The dumps of the job that has written the newest one, as one snapshot.
pub fn dumps(folder: &Path) -> Result<App, BadInput> {
    let entries = std::fs::read_dir(folder).map_err(|error| file_error(folder, error))?.flatten();
    let dated =
        entries.filter_map(|entry| Some((entry.metadata().ok()?.modified().ok()?, entry.path())));
    let is_dump =
        |path: &Path| path.is_file() && path.extension().is_some_and(|own| own == dump::EXTENSION);
    let mut paths: Vec<_> = dated.filter(|(_, path)| is_dump(path)).collect();
    paths.sort();
    let mut all = Vec::new();
    let mut warnings = Vec::new();
    for (_, path) in paths.iter().rev() {
        match recording(path) {
            Ok(mut app) => all.extend(app.last_mut().map(std::mem::take)),
            Err(error) => warnings.push(format!("left out {error}")),
        }
    }
    let (mut own, others) = Snapshot::job_of_the_first(all, |dump| dump);
    own.sort_by_key(|dump| dump.ranks.first().map(|rank_state| rank_state.rank));
    let empty = format!("it holds no dump; a job writes them if {} is set", dump::VARIABLE);
    let mut whole = Snapshot::merged(own)
        .ok_or_else(|| file_error(folder, warnings.first().unwrap_or(&empty)))?;
    if !others.is_empty() {
        warnings.push(format!("left out dumps of other jobs: {}", others.len()));
    }
    let ranks = whole.groups.iter().map(|group| group.ranks).max().unwrap_or(0);
    let missing: Vec<_> =
        (0..ranks).filter(|&rank| whole.state_of(rank).is_none()).take(16).collect();
    if !missing.is_empty() {
        warnings.push(format!("ranks without a dump include {missing:?}"));
    }
    whole.warnings.extend(warnings);
    whole.title = folder.display().to_string();
    whole.diagnosis = diagnose(&whole);
    Ok(App::playing([whole]))
}

fn diagnose(job: &Snapshot) -> Option<Diagnosis> {
    let failed = job.groups.iter().find_map(|group| Some((group, group.failure.clone()?)));
    let waits = job.explain_waits(failed.as_ref().and_then(|(group, _)| group.first_waiter()));
    // These failures name their own cause, and the ranks have dumped at different moments since.
    let is_explained =
        |text: &str| text.starts_with("ranks disagree") || text.ends_with("has died");
    let waits = waits.filter(|_| !failed.as_ref().is_some_and(|(_, text)| is_explained(text)));
    match (waits, failed) {
        (Some(waits), Some((_, headline))) => Some(Diagnosis { headline, ..waits }),
        (Some(waits), None) => {
            Some(Diagnosis { headline: "ended while ranks waited".into(), ..waits })
        }
        (None, failed) => failed.map(|(group, cause)| Diagnosis {
            headline: format!("`{}` has failed", group.name),
            rank: group.culprit.unwrap_or(0),
            cause,
            ..Diagnosis::default()
        }),
    }
}
