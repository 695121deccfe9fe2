//! `NCCL_DEBUG` and `NCCL_DEBUG_FILE`. Without them, warnings go to standard error.

use std::fs::File;
use std::sync::{Arc, OnceLock};

use ringwright_os::machine::host_name;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::writer::BoxMakeWriter;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::reload;

type SetLevel = Box<dyn Fn(LevelFilter) + Send + Sync>;

static SET_LEVEL: OnceLock<SetLevel> = OnceLock::new();

fn prefix(line: &mut Writer) -> std::fmt::Result {
    write!(line, "{}:{} Ringwright", host_name(), std::process::id())
}

fn asked_level() -> Option<LevelFilter> {
    let asked = std::env::var("NCCL_DEBUG").ok().filter(|asked| !asked.is_empty())?;
    Some(match &*asked.to_uppercase() {
        "NONE" => LevelFilter::OFF,
        "INFO" => LevelFilter::INFO,
        "TRACE" => LevelFilter::TRACE,
        _ => LevelFilter::WARN,
    })
}

fn install() -> SetLevel {
    let asked = asked_level();
    let path = if asked.is_some() { std::env::var("NCCL_DEBUG_FILE").ok() } else { None };
    let file = path.map(|path| {
        File::create(
            path.replace("%h", &host_name()).replace("%p", &std::process::id().to_string()),
        )
    });
    let (writer, file_error) = match file {
        Some(Ok(file)) => (BoxMakeWriter::new(Arc::new(file)), None),
        _ if asked.is_none() => (BoxMakeWriter::new(std::io::stderr), None),
        other => (BoxMakeWriter::new(std::io::stdout), other.and_then(Result::err)),
    };
    if asked.is_some_and(|level| level != LevelFilter::OFF) {
        let mut out = tracing_subscriber::fmt::MakeWriter::make_writer(&writer);
        let _ = writeln!(out, "Ringwright {} in place of NCCL", env!("CARGO_PKG_VERSION"));
    }
    let format =
        tracing_subscriber::fmt().with_target(false).with_timer(prefix as fn(&mut Writer) -> _);
    let subscriber = format.with_writer(writer).with_max_level(LevelFilter::TRACE).finish();
    let (filter, handle) = reload::Layer::new(asked.unwrap_or(LevelFilter::WARN));
    let _ = tracing::subscriber::set_global_default(subscriber.with(filter));
    if let Some(error) = file_error {
        tracing::warn!("cannot create NCCL_DEBUG_FILE: {error}");
    }
    Box::new(move |level| _ = handle.reload(level))
}

pub fn start() {
    SET_LEVEL.get_or_init(install);
}

/// Reads `NCCL_DEBUG` again. Messages keep going where they went.
#[unsafe(no_mangle)]
extern "C" fn ncclResetDebugInitInternal() {
    SET_LEVEL.get_or_init(install)(asked_level().unwrap_or(LevelFilter::WARN));
}

#[unsafe(no_mangle)]
extern "C" fn ncclResetDebugInit() {
    ncclResetDebugInitInternal();
}

#[unsafe(no_mangle)]
extern "C" fn pncclResetDebugInit() {
    ncclResetDebugInitInternal();
}
