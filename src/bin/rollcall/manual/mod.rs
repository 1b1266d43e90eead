//! The man pages. Flags and settings come from their declarations, and the rest from the roff files beside this one.

use std::path::Path;

use anyhow::{Context, Result};
use clap::CommandFactory;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, bold, italic, roman};
use rollcall::launch::mpi_conf::{Site, SlurmConf, configure_step};
use rollcall::{Config, Setting};

/// Each page's subcommand, and the sections that follow its flags. The page with no subcommand is `rollcall.1`.
const PAGES: [(Option<&str>, &str); 6] = [
    (None, include_str!("rollcall.roff")),
    (Some("run"), include_str!("run.roff")),
    (Some("doctor"), include_str!("doctor.roff")),
    (Some("bench"), include_str!("bench.roff")),
    (Some("completions"), include_str!("completions.roff")),
    (Some("manual"), include_str!("manual.roff")),
];
const SLURM_PAGE: &str = include_str!("slurm.roff");
const SOURCE: &str = concat!("rollcall ", env!("CARGO_PKG_VERSION"));

pub fn write_pages(directory: &Path) -> Result<()> {
    let write = |name: &str, text: &[u8]| {
        let path = directory.join(name);
        std::fs::write(&path, text).with_context(|| format!("cannot write {path:?}"))
    };
    let mut rollcall = crate::Command::command().disable_help_subcommand(true);
    rollcall.build();
    for (subcommand, sections) in PAGES {
        let command = subcommand.and_then(|name| rollcall.find_subcommand(name));
        // The help's closing examples give way to the page's own.
        let command = command.unwrap_or(&rollcall).clone();
        let command = command.after_help(None).after_long_help(None);
        let page = Man::new(command).source(SOURCE);
        let mut text = Vec::new();
        page.render(&mut text)?;
        text.extend(sections.as_bytes());
        write(&page.get_filename(), &text)?;
    }
    let slurm_page = SLURM_PAGE
        .replace("@SOURCE@", SOURCE)
        .replace("@KEYS@\n", &describe_keys()?);
    write("rollcall-slurm.7", slurm_page.as_bytes())
}

/// A paragraph for each key of `mpi.conf`.
fn describe_keys() -> Result<String> {
    let mut defaults = Config::new();
    configure_step(
        &mut defaults,
        &SlurmConf::default(),
        &Site::default(),
        |_| None,
    )?;
    let mut keys = Roff::new();
    for (setting, default, _) in defaults.describe() {
        let scope = if setting.site_only {
            "A job cannot override it.".into()
        } else {
            format!("A job overrides it with {}.", setting.variable())
        };
        keys.control("TP", []);
        keys.text([bold(key(setting)), roman("="), italic(default)]);
        keys.text([roman(format!("{} {scope}", setting.help.replace('`', "")))]);
    }
    Ok(keys.to_roff())
}

/// `on_failure` is `RollcallOnFailure`.
fn key(setting: &Setting) -> String {
    let mut key = String::from("Rollcall");
    for word in setting.name.split('_') {
        let capitals = match word {
            "ucx" | "pmi" => word.len(),
            _ => 1,
        };
        key += &word[..capitals].to_ascii_uppercase();
        key += &word[capitals..];
    }
    key
}
