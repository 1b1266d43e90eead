//! `rollcall doctor`: why a job would not start, on this machine and between the nodes of a job.

mod diagnosis;
mod finding;
mod machine;
mod matrix;
mod report;
mod slurm;
mod survey;
mod tcp;

use std::fmt::Write;
use std::time::Duration;

use anyhow::Result;
use rollcall::support::one_line;
use rollcall::support::seconds;
use rollcall::{Config, Path, PmiClient};
use serde::Serialize;

use self::finding::{Finding, Level};
use self::matrix::Matrix;
use self::slurm::Slurm;
use self::survey::Survey;
use crate::console::{self, Stream};

#[derive(clap::Args)]
pub struct Options {
    /// Print one JSON object.
    #[arg(long)]
    json: bool,
    /// Exit with 1 on warnings too, and not only on failures.
    #[arg(long)]
    strict: bool,
    /// How long a connection may take before it counts as unanswered.
    #[arg(long, value_name = "SECONDS", default_value = "2", value_parser = seconds)]
    wait: Duration,
    /// Keep the connections between the nodes busy for this long, to catch resets and outages.
    #[arg(long, value_name = "SECONDS", default_value = "0", value_parser = seconds)]
    watch: Duration,
}

#[derive(Serialize)]
struct SettingInUse {
    name: String,
    value: String,
    origin: String,
}

#[derive(Serialize)]
struct Checkup {
    host: String,
    version: &'static str,
    /// The worst of the findings.
    level: Level,
    findings: Vec<Finding>,
    settings: Vec<SettingInUse>,
    matrices: Vec<Matrix>,
}

/// Returns the exit status. In a job, only rank 0 prints.
pub fn doctor(options: &Options) -> Result<i32> {
    let slurm = Slurm::find();
    let mut config = Config::new();
    let mut findings = Vec::new();
    if let Err(error) = configure(&mut config, slurm.as_ref()) {
        let finding = Level::Failure.about("settings", error.message);
        findings.push(finding.remedy("correct the value, or remove it"));
    }
    findings.extend(machine::check(&config));

    let mut matrices = Vec::new();
    if let Some(launcher) = PmiClient::open()? {
        let survey = Survey {
            config: &config,
            wait: options.wait,
            watch: options.watch,
        };
        let reports = survey.run(launcher, &findings)?;
        if reports.is_empty() {
            return Ok(0);
        }
        findings.extend(diagnosis::diagnose(&reports, config.settings().transport));
        matrices.extend(Matrix::new(&reports, Path::Tcp));
        matrices.extend(Matrix::new(&reports, Path::Ucx));
    } else if is_in_parallel_job() {
        let text =
            "not checked, because the launcher offers no PMI for doctor's ranks to meet over";
        let remedy = "start doctor with srun --mpi=pmix_rollcall, srun --mpi=pmi2 or rollcall run";
        findings.push(Level::Warning.about("network", text).remedy(remedy));
    }

    // Slurm is checked last, so that only rank 0 asks its controller, but is shown first.
    let mut all_findings = match slurm {
        Some(slurm) => slurm.check(),
        None => vec![Level::Ok.about("slurm", "not installed")],
    };
    all_findings.extend(findings);
    let outcome = Checkup::new(&config, all_findings, matrices);
    let text = if options.json {
        serde_json::to_string_pretty(&outcome)? + "\n"
    } else {
        outcome.render()?
    };
    console::write(Stream::Output, &[text.as_bytes()])?;
    let has_failed =
        outcome.level == Level::Failure || (options.strict && outcome.level == Level::Warning);
    Ok(has_failed.into())
}

/// Takes the settings that a job started here would have.
fn configure(config: &mut Config, slurm: Option<&Slurm>) -> rollcall::Result<()> {
    match slurm {
        Some(slurm) if slurm.governs() => slurm.configure(config),
        _ => config.read_variables(|name| std::env::var(name).ok(), true),
    }
}

fn is_in_parallel_job() -> bool {
    ["SLURM_STEP_NUM_NODES", "OMPI_COMM_WORLD_SIZE"]
        .iter()
        .any(|name| std::env::var(name).is_ok_and(|count| count != "1"))
}

impl Checkup {
    fn new(config: &Config, findings: Vec<Finding>, matrices: Vec<Matrix>) -> Self {
        let mut settings = Vec::new();
        for (setting, value, origin) in config.describe() {
            settings.push(SettingInUse {
                name: setting.variable(),
                value: value.into(),
                origin: origin.unwrap_or("default").into(),
            });
        }
        let worst = findings.iter().map(|finding| finding.level).max();
        Self {
            host: rollcall::launch::hosts::local_name(),
            version: env!("CARGO_PKG_VERSION"),
            level: worst.unwrap_or(Level::Ok),
            findings,
            settings,
            matrices,
        }
    }

    fn render(&self) -> Result<String> {
        let mut text = format!("rollcall {} on {}\n\n", self.version, self.host);
        for setting in &self.settings {
            let assignment = format!("{}={}", setting.name, one_line(&setting.value));
            writeln!(text, "{assignment:36} {}", setting.origin)?;
        }
        for matrix in &self.matrices {
            write!(text, "\n{matrix}")?;
        }
        text.push('\n');
        for finding in &self.findings {
            let (level, subject) = (finding.level.label(), &finding.subject);
            writeln!(text, "{level:5} {subject:11} {}", one_line(&finding.text))?;
            if let Some(remedy) = &finding.remedy {
                writeln!(text, "{:17} remedy: {remedy}", "")?;
            }
        }
        Ok(text)
    }
}
