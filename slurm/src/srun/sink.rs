//! Where the hub's messages and output go.

use std::io::{Write, stderr, stdout};
use std::sync::Arc;

use crate::api::{Slurm, SlurmProgram, StepLog};

pub enum OutputSink {
    /// srun's standard output and error.
    Terminal,
    /// Under `srun --async` the user has no terminal.
    DaemonLog(Arc<StepLog>),
}

impl OutputSink {
    pub fn new(slurm: &Slurm, log: Arc<StepLog>) -> Self {
        if slurm.program == SlurmProgram::Srun {
            Self::Terminal
        } else {
            Self::DaemonLog(log)
        }
    }

    /// Shows the user one line of ours.
    pub fn message(&self, text: &str) {
        match self {
            Self::Terminal => self.output(false, format!("rollcall: {text}\n").as_bytes()),
            Self::DaemonLog(log) => log.write(text),
        }
    }

    /// Prints what a rank asked to have printed. A daemon drops it, so that no user can forge its log.
    pub fn output(&self, to_stdout: bool, text: &[u8]) {
        if let Self::DaemonLog(_) = self {
            return;
        }
        // There is nowhere else to report that the user's output is closed.
        if to_stdout {
            let _ = stdout().write_all(text).and_then(|()| stdout().flush());
        } else {
            let _ = stderr().write_all(text);
        }
    }
}
