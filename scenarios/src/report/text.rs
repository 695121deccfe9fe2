//! A report as people read it.

use std::fmt;
use std::fmt::{Display, Formatter};

use ringwright_types::units::{Bytes, microseconds};

use super::table::Table;
use super::{Outcome, Report};

impl Display for Outcome {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Completed => "completed",
            Self::OutOfMemory => "out of memory",
            Self::Hang => "hang",
            Self::Mismatch => "mismatch",
            Self::Error => "error",
        })
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let plural = if self.ranks == 1 { "" } else { "s" };
        let model = self
            .fidelity
            .map_or(String::new(), |fidelity| format!("; {} at {fidelity} fidelity", self.library));
        writeln!(f, "{}: {} rank{plural} on {}{model}", self.scenario, self.ranks, self.hardware)?;
        self.verdict(f)?;
        self.training.iter().try_for_each(|figures| figures.fmt(f))?;
        self.inference.iter().try_for_each(|figures| figures.fmt(f))?;
        self.collectives(f)?;
        self.memory(f)?;
        self.communicators(f)?;
        if !self.breaches.is_empty() || !self.warnings.is_empty() {
            writeln!(f)?;
        }
        self.breaches
            .iter()
            .try_for_each(|breach| writeln!(f, "Expectation breached: {breach}"))?;
        self.warnings.iter().try_for_each(|warning| writeln!(f, "Warning: {warning}"))
    }
}

impl Report {
    fn verdict(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let time = microseconds(self.time_us);
        let Some(failure) = &self.failure else {
            let checked =
                if self.checked { " Every result was checked, and is right." } else { "" };
            let skipped = match self.skipped_passes {
                0 => String::new(),
                passes => format!(" {passes} passes in steady state were extrapolated."),
            };
            return writeln!(f, "Fits, and completes in {time}.{checked}{skipped}");
        };
        writeln!(f, "Failed after {time}: {}.", failure.headline(self.outcome))?;
        writeln!(f, "  Cause: {}", failure.cause)?;
        if let (Some(bytes), Some(number @ 2..)) = (failure.request_bytes, failure.request_number) {
            writeln!(f, "  It was the rank's request number {number} for {}.", Bytes(bytes))?;
        }
        failure.chain.iter().try_for_each(|link| writeln!(f, "    {link}"))?;
        failure.remedies.iter().try_for_each(|remedy| writeln!(f, "  Remedy: {remedy}"))
    }

    fn collectives(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if self.collectives.is_empty() {
            return Ok(());
        }
        let mut table = Table::new([
            ">line",
            "operation",
            "group",
            ">size",
            ">calls",
            "algorithm",
            ">time each",
            ">bus GB/s",
            if self.fidelity.is_some() { "limited by" } else { "" },
        ]);
        for each in &self.collectives {
            let (method, bandwidth) =
                (format!("{}, {}", each.algorithm, each.path), format!("{:.1}", each.busbw_gbs));
            let (size, time) = (Bytes(each.size_bytes), microseconds(each.time_us));
            table.row(&[
                &each.line,
                &each.operation,
                &each.group,
                &size,
                &each.calls,
                &method,
                &time,
                &bandwidth,
                &each.bottleneck.as_ref().map_or(String::new(), ToString::to_string),
            ]);
        }
        write!(f, "\nCollectives\n{table}")
    }

    fn memory(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let memory = &self.memory;
        let [peak, capacity, headroom, library] = [
            memory.peak_bytes,
            memory.capacity_bytes,
            memory.headroom_bytes,
            memory.library_peak_bytes,
        ]
        .map(Bytes);
        writeln!(
            f,
            "\nMemory of device {}, the fullest: {peak} of {capacity}, {headroom} to spare; the library takes {library}",
            memory.device
        )?;
        let mut table = Table::new(["holder", "purpose", ">blocks", ">memory"]);
        for holder in &memory.holders {
            let name = holder.label();
            let purpose =
                format!("{}{}", holder.purpose, if holder.on_host { " (host memory)" } else { "" });
            table.row(&[&name, &purpose, &holder.allocations, &Bytes(holder.bytes)]);
        }
        if memory.holders.is_empty() { Ok(()) } else { table.fmt(f) }
    }

    fn communicators(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let mut table = Table::new(["group", ">ranks", ">count", ">memory each", ""]);
        let mut sorted: Vec<_> = self
            .communicators
            .iter()
            .map(|each| (each.line, &each.name, each.ranks, each.bytes, each.leaked))
            .collect();
        sorted.sort();
        for alike in sorted.chunk_by(|a, b| a == b) {
            let (line, name, ranks, bytes, leaked) = alike[0];
            let note = if leaked {
                format!("leaked: made on line {line}, never destroyed")
            } else {
                String::new()
            };
            table.row(&[name, &ranks, &alike.len(), &Bytes(bytes), &note]);
        }
        if sorted.is_empty() {
            Ok(())
        } else {
            write!(f, "\nCommunicators on that device\n{table}")
        }
    }
}
