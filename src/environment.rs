//! The variables of `exec` and `watch`, for a program that they do not start themselves.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use ringwright_telemetry::publisher;
use ringwright_text::BadInput;
use serde::Serialize;

use crate::library::Embedded;
use crate::{output, watched};

pub type Variables = Vec<(&'static str, OsString)>;

#[derive(clap::Args)]
#[group(multiple = false)]
pub struct Environment {
    /// Put the library in DIR, and print the variables for a launcher such as Ray or Kubernetes
    #[arg(long, requires = "dir", conflicts_with_all = ["command", "metrics", "report", "emit_scenario"])]
    print_env: bool,
    /// The Python package asks with this what to set in its own process.
    #[arg(long, hide = true, conflicts_with = "command")]
    for_process: Option<u32>,
}

#[derive(Serialize)]
struct ForProcess {
    library: PathBuf,
    variables: BTreeMap<&'static str, PathBuf>,
    /// The folders that the process removes at its end.
    temporary: Vec<PathBuf>,
}

impl Environment {
    pub fn is_wanted(&self) -> bool {
        self.print_env || self.for_process.is_some()
    }

    /// `variables` gives those that load the library from a path.
    pub fn print(
        &self,
        library: &Embedded,
        job_folder: Option<&Path>,
        needs_a_folder: bool,
        variables: impl Fn(&Path) -> Variables,
    ) -> Result<ExitCode, BadInput> {
        let job_folder = job_folder.map(watched::make_folder).transpose()?;
        let all = |path: &Path, folder: Option<&Path>| {
            let folder = folder.map(|folder| (publisher::FOLDER_VARIABLE, folder.into()));
            variables(path).into_iter().chain(folder)
        };
        let text = match (self.for_process, job_folder.as_deref()) {
            (Some(process), stated) => {
                let (private, path) = library.unpack()?;
                let lacks_a_folder = needs_a_folder && stated.is_none();
                let made =
                    lacks_a_folder.then(|| watched::temporary_folder(process)).transpose()?;
                let folder = stated.or(made.as_ref().map(|made| made.path()));
                let variables = all(&path, folder).map(|(name, value)| (name, value.into()));
                let variables = variables.collect();
                let temporary = [private].into_iter().chain(made).map(|each| each.keep()).collect();
                serde_json::to_string(&ForProcess { library: path, variables, temporary })
                    .map_err(|error| BadInput(format!("cannot write the variables: {error}")))?
            }
            (None, Some(folder)) => {
                let lines = all(&library.install(folder)?, Some(folder));
                lines.map(|(name, value)| format!("{name}={}\n", value.display())).collect()
            }
            (None, None) => unreachable!("--print-env requires --dir"),
        };
        output::result(&text, false).map(|()| ExitCode::SUCCESS)
    }
}
