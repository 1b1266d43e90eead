//! `rollcall doctor`: why a job would not start, on this machine and between the nodes of a job.

mod diagnosis;
mod machine;
mod slurm;
mod survey;
mod tcp;

use std::fmt::Write;
use std::time::Duration;

use anyhow::Result;
use rollcall::Config;
use rollcall::Setting;
use rollcall::util::text::one_line;
use serde::{Deserialize, Serialize};

use self::diagnosis::Matrix;
use crate::console::{self, Stream};
use crate::exchange::Exchange;
use crate::run::seconds;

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
    /// Keep the links busy for this long, to catch resets and outages.
    #[arg(long, value_name = "SECONDS", default_value = "0", value_parser = seconds)]
    watch: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Level {
    Ok,
    /// Jobs start, but something is likely to cost time or to hurt later.
    Warning,
    /// Jobs do not start, or not in the way that the settings ask for.
    Failure,
}

/// The result of one check.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Finding {
    level: Level,
    subject: String,
    text: String,
    remedy: Option<String>,
}

impl Level {
    fn about(self, subject: &str, text: impl Into<String>) -> Finding {
        Finding {
            level: self,
            subject: subject.into(),
            text: text.into(),
            remedy: None,
        }
    }
}

impl Finding {
    fn remedy(self, remedy: impl Into<String>) -> Self {
        Self {
            remedy: Some(remedy.into()),
            ..self
        }
    }
}

#[derive(Serialize)]
struct SettingInUse {
    name: String,
    value: String,
    origin: String,
}

#[derive(Serialize)]
struct Outcome {
    host: String,
    version: &'static str,
    /// The worst of the findings.
    level: Level,
    findings: Vec<Finding>,
    settings: Vec<SettingInUse>,
    matrices: Vec<Matrix>,
}

/// Returns 1 if something failed. In a job, rank 0 speaks for all.
pub fn doctor(options: &Options) -> Result<i32> {
    let slurm = slurm::Slurm::find();
    let mut config = Config::new();
    let configured = match slurm.as_ref().filter(|slurm| slurm.governs()) {
        Some(slurm) => slurm.configure(&mut config),
        None => config.read_variables(|name| std::env::var(name).ok(), true),
    };
    let mistake = |error: rollcall::Error| {
        Level::Failure
            .about("settings", error.message)
            .remedy("correct the value, or remove it")
    };
    let mut findings: Vec<_> = configured.err().map(mistake).into_iter().collect();
    findings.extend(machine::check(&config));

    let mut matrices = Vec::new();
    if let Some(exchange) = Exchange::open()? {
        let notes = survey::survey(exchange, &config, &findings, options)?;
        if notes.is_empty() {
            return Ok(0);
        }
        findings.extend(diagnosis::diagnose(&notes, config.settings().transport));
        matrices = diagnosis::matrices(&notes);
    } else if ["SLURM_STEP_NUM_NODES", "OMPI_COMM_WORLD_SIZE"]
        .iter()
        .any(|name| std::env::var(name).is_ok_and(|count| count != "1"))
    {
        let remedy = "start doctor with srun --mpi=pmix_rollcall, srun --mpi=pmi2 or rollcall run";
        findings.push(
            Level::Warning
                .about("network", "not tried, since the launcher offers no PMI")
                .remedy(remedy),
        );
    }
    findings.splice(
        0..0,
        slurm.map_or_else(
            || vec![Level::Ok.about("slurm", "not installed")],
            |slurm| slurm.check(),
        ),
    );

    let level = findings
        .iter()
        .map(|finding| finding.level)
        .max()
        .unwrap_or(Level::Ok);
    let in_use = |(setting, value, origin): (&Setting, &str, Option<&str>)| SettingInUse {
        name: setting.variable(),
        value: value.into(),
        origin: origin.unwrap_or("default").into(),
    };
    let settings = config.describe().map(in_use).collect();
    let outcome = Outcome {
        host: crate::host_name(),
        version: env!("CARGO_PKG_VERSION"),
        level,
        findings,
        settings,
        matrices,
    };
    let text = if options.json {
        serde_json::to_string_pretty(&outcome)? + "\n"
    } else {
        outcome.render()?
    };
    console::write(Stream::Output, &[text.as_bytes()])?;
    Ok((level
        >= if options.strict {
            Level::Warning
        } else {
            Level::Failure
        })
    .into())
}

impl Outcome {
    fn render(&self) -> Result<String> {
        let mut text = format!("rollcall {} on {}\n\n", self.version, self.host);
        for SettingInUse {
            name,
            value,
            origin,
        } in &self.settings
        {
            writeln!(
                text,
                "{:36} {origin}",
                format!("{name}={}", one_line(value))
            )?;
        }
        for matrix in &self.matrices {
            write!(text, "\n{matrix}")?;
        }
        text.push('\n');
        for finding in &self.findings {
            let level = ["ok", "WARN", "FAIL"][finding.level as usize];
            writeln!(
                text,
                "{level:5} {:11} {}",
                finding.subject,
                one_line(&finding.text)
            )?;
            if let Some(remedy) = &finding.remedy {
                writeln!(text, "{:17} remedy: {remedy}", "")?;
            }
        }
        Ok(text)
    }
}
