//! The `ringwright` command.

mod commands;
mod doctor;
mod output;
mod viewing;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Simulate, run and benchmark GPU collective communication.
///
/// Exit status: 0 all is well; 1 the workload fails, or a check or an `expect` does; 2 bad input,
/// or no such backend.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Sim(commands::sim::Arguments),
    Run(commands::run::Arguments),
    Bench(commands::bench::Arguments),
    Top(commands::top::Arguments),
    Doctor(commands::doctor::Arguments),
    List(commands::list::Arguments),
    Soak(commands::soak::Arguments),
}

fn main() -> ExitCode {
    ringwright_runtime::internal::ask_for_all_queues();
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).without_time().init();
    let succeeded = match Arguments::parse().command {
        Command::Sim(arguments) => commands::sim::main(&arguments),
        Command::Run(arguments) => commands::run::main(&arguments),
        Command::Bench(arguments) => commands::bench::main(&arguments),
        Command::Top(arguments) => commands::top::main(&arguments),
        Command::Doctor(arguments) => commands::doctor::main(&arguments),
        Command::Soak(arguments) => commands::soak::main(&arguments),
        Command::List(arguments) => commands::list::main(&arguments),
    };
    match succeeded {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::from(1),
        Err(error) => {
            output::note(format_args!("error: {error}"));
            ExitCode::from(2)
        }
    }
}
