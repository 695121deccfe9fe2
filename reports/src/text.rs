//! A report as people read it.

use std::fmt;
use std::fmt::{Display, Formatter};

use ringwright_text::Table;
use ringwright_text::table::{left, right};
use ringwright_types::units::{Bytes, microseconds};

use crate::{Outcome, Report};

const STRAGGLERS_SHOWN: usize = 3;

/// A title, with labelled values under it.
pub fn figures(f: &mut Formatter<'_>, title: &str, rows: &[(String, String)]) -> fmt::Result {
    writeln!(f, "\n{title}")?;
    let width = rows.iter().map(|row| row.0.chars().count()).max().unwrap_or(0);
    for (label, value) in rows {
        writeln!(f, "  {label:width$}  {value}")?;
    }
    Ok(())
}

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let plural = if self.ranks == 1 { "" } else { "s" };
        let model = self
            .fidelity
            .map_or(String::new(), |fidelity| format!("; {} at {fidelity} fidelity", self.library));
        writeln!(f, "{}: {} rank{plural} on {}{model}", self.scenario, self.ranks, self.hardware)?;
        self.summary(f)?;
        for breach in self.breaches.iter() {
            writeln!(f, "Expectation breached: {breach}")?;
        }
        for straggler in self.stragglers.iter().take(STRAGGLERS_SHOWN) {
            writeln!(f, "Straggler: {straggler}.")?;
        }
        if let more @ 1.. = self.stragglers.len().saturating_sub(STRAGGLERS_SHOWN) {
            writeln!(f, "The JSON lists {more} more.")?;
        }
        if let Some(figures) = &self.training {
            figures.fmt(f)?;
        }
        if let Some(figures) = &self.inference {
            figures.fmt(f)?;
        }
        self.collectives(f)?;
        self.memory(f)?;
        self.communicators(f)?;
        if !self.warnings.is_empty() {
            writeln!(f)?;
        }
        for warning in self.warnings.iter() {
            writeln!(f, "Warning: {warning}")?;
        }
        Ok(())
    }
}

impl Report {
    fn summary(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let time = microseconds(self.time_us);
        let Some(failure) = &self.failure else {
            if self.inference.is_some() {
                return writeln!(
                    f,
                    "Fits. The KV cache takes most of what is listed as spare below."
                );
            }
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
        for link in failure.chain.iter() {
            writeln!(f, "    {link}")?;
        }
        for remedy in failure.remedies.iter() {
            writeln!(f, "  Remedy: {remedy}")?;
        }
        Ok(())
    }

    fn collectives(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if self.collectives.is_empty() {
            return Ok(());
        }
        let mut table = Table::new([
            right("line"),
            left("operation"),
            left("group"),
            right("size"),
            right("calls"),
            left("algorithm"),
            right("time each"),
            right("bus GB/s"),
            if self.fidelity.is_some() { left("limited by") } else { left("") },
        ]);
        for each in &self.collectives {
            let method = format!("{}, {}", each.algorithm, each.path);
            let bandwidth = format!("{:.1}", each.busbw_gbs);
            let size = Bytes(each.size_bytes);
            let time = microseconds(each.time_us);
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
        let rest = match self.outcome {
            Outcome::OutOfMemory => " before the failure".into(),
            _ => format!(", {headroom} to spare"),
        };
        writeln!(
            f,
            "\nMemory of device {}, the fullest: {peak} of {capacity}{rest}; the library takes {library}",
            memory.device
        )?;
        let mut table =
            Table::new([left("holder"), left("purpose"), right("blocks"), right("memory")]);
        for holder in &memory.holders {
            let name = holder.label();
            let purpose =
                format!("{}{}", holder.purpose, if holder.on_host { " (host memory)" } else { "" });
            table.row(&[&name, &purpose, &holder.allocations, &Bytes(holder.bytes)]);
        }
        if memory.holders.is_empty() { Ok(()) } else { table.fmt(f) }
    }

    fn communicators(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let mut table = Table::new([
            left("group"),
            right("ranks"),
            right("count"),
            right("memory each"),
            left(""),
        ]);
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
