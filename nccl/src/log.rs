//! `NCCL_DEBUG` and `NCCL_DEBUG_FILE`. Without them, warnings go to standard error.

use std::fs::File;
use std::sync::{Arc, Once};

use ringwright_runtime::internal::host_name;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::writer::BoxMakeWriter;

fn prefix(line: &mut Writer) -> std::fmt::Result {
    write!(line, "{}:{} Ringwright", host_name(), std::process::id())
}

pub fn start() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        let asked = std::env::var("NCCL_DEBUG").unwrap_or_default().to_uppercase();
        let level = match &*asked {
            "NONE" => LevelFilter::OFF,
            "INFO" => LevelFilter::INFO,
            "TRACE" => LevelFilter::TRACE,
            _ => LevelFilter::WARN,
        };
        let path = std::env::var("NCCL_DEBUG_FILE").ok().filter(|_| !asked.is_empty());
        let file = path.map(|path| {
            File::create(
                path.replace("%h", &host_name()).replace("%p", &std::process::id().to_string()),
            )
        });
        let (writer, trouble) = match file {
            Some(Ok(file)) => (BoxMakeWriter::new(Arc::new(file)), None),
            _ if asked.is_empty() => (BoxMakeWriter::new(std::io::stderr), None),
            other => (BoxMakeWriter::new(std::io::stdout), other.and_then(Result::err)),
        };
        if !asked.is_empty() && level != LevelFilter::OFF {
            let mut out = tracing_subscriber::fmt::MakeWriter::make_writer(&writer);
            let _ = writeln!(out, "Ringwright {} in place of NCCL", env!("CARGO_PKG_VERSION"));
        }
        let format =
            tracing_subscriber::fmt().with_target(false).with_timer(prefix as fn(&mut Writer) -> _);
        let _ = format.with_writer(writer).with_max_level(level).try_init();
        trouble.iter().for_each(|error| tracing::warn!("cannot create NCCL_DEBUG_FILE: {error}"));
    });
}
