//! The running job: its hub, its crews, and the decision of how it ends.
//!
//! This thread only waits for events. It never writes, so a reader that has stopped cannot keep it from a signal.

use std::collections::{BTreeMap, VecDeque};
use std::io::{ErrorKind, IsTerminal, Read};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::signal::{Signal, raise};
use rollcall::{Exit, Hub, HubEvent, Launch, Spawn};

use super::plan::{Placed, Plan};
use super::remote::{Reach, Remote};
use crate::console::{self, Stream};
use crate::crew::{Command, Crew, Input, Order, Report};
use crate::{background, signals};

/// How long ranks have to act on a signal that asks them to end, and crews to report once they are stopped.
const PATIENCE: Duration = Duration::from_secs(5);
/// Hosts that are being connected to at once.
const CONNECTING: usize = 64;
const PROGRESS_AFTER: Duration = Duration::from_secs(2);
/// Pieces of standard input that may be on their way to rank 0.
const INPUT_WINDOW: usize = 8;
/// What Open MPI's mpirun exits with: ETIMEDOUT.
const TIMED_OUT: i32 = 110;

enum Event {
    Hub(rollcall::Result<HubEvent>),
    Crew(usize, Report),
    Signal(Signal),
    Input(Vec<u8>),
    Printed,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    TimeLimit,
    /// A host is slow to start.
    Notice,
    /// An agent has not answered.
    Connect,
    /// The ranks did not end when a signal asked them to.
    Force,
    /// A stopped crew did not report.
    Abandon,
    Progress,
    /// The crews have had time to pass on Ctrl-Z.
    Suspend,
}

enum Handle {
    Local(Crew),
    Remote(Remote),
}

struct Member {
    host: String,
    ranks: u32,
    handle: Handle,
    started: bool,
}

impl Member {
    fn is_silent(&self) -> bool {
        matches!(&self.handle, Handle::Remote(remote) if !remote.has_greeted())
    }

    fn command(&self, command: Command) {
        match &self.handle {
            Handle::Local(crew) => crew.command(command),
            Handle::Remote(remote) => remote.command(command),
        }
    }
}

struct Supervisor {
    plan: Plan,
    hub: Arc<Hub>,
    sender: Sender<Event>,
    /// Text for the thread that prints. `None` asks it to say when all is out.
    printer: Sender<Option<(Stream, Vec<u8>)>>,
    timers: BTreeMap<Timer, Instant>,
    /// By the order of their start, so that rank 0 is in crew 0.
    crews: BTreeMap<usize, Member>,
    crews_started: usize,
    connecting: usize,
    queue: VecDeque<(String, Order)>,
    input_credit: Option<Sender<()>>,
    /// The first rank that failed: its status, and a sentence.
    first_failure: Option<(i32, String)>,
    /// The signal that asked us to end.
    interrupted: Option<Signal>,
    /// Set when the job is ended before its time.
    verdict: Option<i32>,
    hub_finished: bool,
    printed: bool,
    abandoned: bool,
}

/// Runs the job to its end, and returns its exit status.
pub fn supervise(plan: Plan, first: &Placed, time_limit: Option<Duration>) -> Result<i32> {
    crate::crew::make_room_for_ranks();
    let (sender, events) = mpsc::channel();
    let signalled = sender.clone();
    signals::catch(move |signal| _ = signalled.send(Event::Signal(signal)))?;
    let name = format!("rollcall-{}-{:08x}", std::process::id(), getrandom::u32()?);
    let launch = Launch {
        name,
        layout: first.layout.clone(),
        universe: plan.universe().max(first.layout.size()),
    };
    let hub = Arc::new(Hub::new(&plan.config, launch)?);
    let (served, hub_events) = (hub.clone(), sender.clone());
    background(move || serve(&served, &hub_events))?;
    let (printer, texts) = mpsc::channel();
    let printed = sender.clone();
    background(move || print(&texts, &printed))?;

    let mut job = Supervisor {
        plan,
        hub: hub.clone(),
        sender,
        printer,
        timers: BTreeMap::new(),
        crews: BTreeMap::new(),
        crews_started: 0,
        connecting: 0,
        queue: VecDeque::new(),
        input_credit: None,
        first_failure: None,
        interrupted: None,
        verdict: None,
        hub_finished: false,
        printed: false,
        abandoned: false,
    };
    time_limit
        .into_iter()
        .for_each(|limit| job.set_timer(Timer::TimeLimit, limit));
    if std::io::stderr().is_terminal()
        && first
            .layout
            .hosts()
            .iter()
            .any(|host| !job.plan.is_here(&host))
    {
        job.set_timer(Timer::Progress, PROGRESS_AFTER);
    }
    job.launch(first, hub.contact());
    job.wait(&events, |job| job.crews.is_empty());
    // After an early end some nodes may never have called in. Otherwise all have taken leave by now.
    hub.finish(if job.verdict.is_some() {
        Duration::ZERO
    } else {
        PATIENCE
    });
    job.abandoned = false;
    job.wait(&events, |job| job.hub_finished);
    Ok(job.conclude(&events))
}

impl Supervisor {
    fn wait(&mut self, events: &Receiver<Event>, until: impl Fn(&Self) -> bool) {
        while !until(self) && !self.abandoned {
            let next = self
                .timers
                .iter()
                .min_by_key(|(_, due)| **due)
                .map(|(timer, due)| (*timer, *due));
            match events.recv_timeout(next.map_or(Duration::MAX, |(_, due)| {
                due.saturating_duration_since(Instant::now())
            })) {
                Ok(Event::Hub(event)) => self.on_hub(event),
                Ok(Event::Crew(crew, report)) => self.on_report(crew, report),
                Ok(Event::Signal(signal)) => self.on_signal(signal),
                Ok(Event::Input(piece)) => self
                    .crews
                    .get(&0)
                    .into_iter()
                    .for_each(|crew| crew.command(Command::Input(piece.clone()))),
                Ok(Event::Printed) => self.printed = true,
                Err(_) => next.into_iter().for_each(|(timer, _)| self.on_timer(timer)),
            }
        }
    }

    fn conclude(mut self, events: &Receiver<Event>) -> i32 {
        let status = match (self.verdict, self.first_failure.take()) {
            (Some(status), _) => status,
            (None, None) => 0,
            (None, Some((status, sentence))) => {
                self.say(if self.interrupted.is_some() {
                    ""
                } else {
                    &sentence
                });
                status
            }
        };
        let _ = self.printer.send(None);
        self.wait(events, |job| job.printed);
        // Only the low byte survives, and MPI_Abort(256) must not look like success.
        if status != 0 && status & 0xff == 0 {
            1
        } else {
            status
        }
    }

    fn launch(&mut self, placed: &Placed, contact: &str) {
        self.queue.extend(self.plan.orders(placed, contact));
        self.start_queued();
    }

    fn start_queued(&mut self) {
        while self.connecting < CONNECTING
            && let Some((host, order)) = self.queue.pop_front()
        {
            if let Err(error) = self.start(&host, order) {
                self.end(1, &format!("{host}: {error:#}"));
            }
        }
    }

    fn start(&mut self, host: &str, order: Order) -> Result<()> {
        let (number, sender) = (self.crews_started, self.sender.clone());
        let report = move |report| _ = sender.send(Event::Crew(number, report));
        let ranks = order
            .tasks
            .iter()
            .map(|(_, ranks)| ranks.len() as u32)
            .sum();
        if order.input == Input::Forwarded {
            let ((credit, credits), sender) = (mpsc::channel(), self.sender.clone());
            background(move || read_input(&credits, &sender))?;
            self.input_credit = Some(credit);
        }
        let handle = match self.plan.is_here(host) {
            true => Handle::Local(Crew::start(order, console::write, report)?),
            false => Handle::Remote(Remote::start(&self.plan.reach, host, order, report)?),
        };
        self.set_timer(Timer::Notice, self.plan.config.settings().stall_notice);
        self.set_timer(Timer::Connect, self.plan.config.settings().timeout);
        self.crews.insert(
            number,
            Member {
                host: host.into(),
                ranks,
                handle,
                started: false,
            },
        );
        self.crews_started += 1;
        self.connecting += 1;
        Ok(())
    }

    fn on_hub(&mut self, event: rollcall::Result<HubEvent>) {
        match event {
            Ok(HubEvent::Message(message)) => self.say(&message),
            Ok(HubEvent::Output { to_stdout, text }) => {
                let _ = self.printer.send(Some((
                    if to_stdout {
                        Stream::Output
                    } else {
                        Stream::Error
                    },
                    text.into(),
                )));
            }
            // Ranks that die of a signal which the user sent are no news.
            Ok(HubEvent::End { status, message }) => self.end(
                status,
                if self.interrupted.is_some() {
                    ""
                } else {
                    &message
                },
            ),
            Ok(HubEvent::Spawn { id, request }) => {
                if let Err(error) = self.spawn(id, &request) {
                    self.hub.spawn_failed(id, &format!("{error:#}"));
                }
            }
            Ok(HubEvent::SpawnEnded { .. }) => {}
            Ok(HubEvent::Finished) => self.hub_finished = true,
            Err(error) => {
                self.end(1, &error.message);
                self.hub_finished = true;
            }
        }
    }

    fn spawn(&mut self, id: u64, request: &Spawn) -> Result<()> {
        anyhow::ensure!(
            self.verdict.is_none() && self.interrupted.is_none() && !self.crews.is_empty(),
            "the job is ending"
        );
        let before = self.plan.load.clone();
        let placed = self.plan.spawn(request)?;
        let contact = self
            .hub
            .spawned(id, placed.layout.clone())
            .inspect_err(|_| self.plan.load = before)?;
        self.launch(&placed, &contact);
        Ok(())
    }

    fn on_report(&mut self, number: usize, report: Report) {
        let Some(crew) = self.crews.get_mut(&number) else {
            return;
        };
        let host = crew.host.clone();
        if matches!(report, Report::Started | Report::Done)
            && !std::mem::replace(&mut crew.started, true)
        {
            self.connecting -= 1;
        }
        match report {
            Report::Started if number == 0 => (0..INPUT_WINDOW).for_each(|_| self.allow_input()),
            Report::Started => {}
            Report::InputTaken => self.allow_input(),
            Report::Failed { rank, exit } => {
                let failure = exit
                    .failure()
                    .map(|status| (status, format!("rank {rank} on {host} {}", describe(exit))));
                self.first_failure = self.first_failure.take().or(failure);
            }
            Report::Trouble { status, message } if message.is_empty() => self.end(status, ""),
            Report::Trouble { status, message } => self.end(status, &format!("{host}: {message}")),
            Report::Done => self
                .crews
                .remove(&number)
                .into_iter()
                .for_each(|crew| self.plan.load.release(&host, crew.ranks)),
        }
        self.start_queued();
    }

    fn allow_input(&self) {
        self.input_credit
            .iter()
            .for_each(|credit| _ = credit.send(()));
    }

    fn on_signal(&mut self, signal: Signal) {
        if !signals::ENDING.contains(&signal) {
            self.tell_all(&Command::Signal(signal as i32));
            match signal {
                Signal::SIGTSTP => self.set_timer(Timer::Suspend, Duration::from_millis(100)),
                Signal::SIGCONT => _ = self.timers.remove(&Timer::Suspend),
                _ => {}
            }
        } else if self.interrupted.replace(signal).is_some()
            || self.connecting > 0
            || self.crews.is_empty()
        {
            // The user insists, or the job has not all started, or only a stalled reader is left.
            self.on_timer(Timer::Force);
        } else {
            self.tell_all(&Command::Signal(signal as i32));
            self.tell_all(&Command::Signal(Signal::SIGCONT as i32));
            self.set_timer(Timer::Force, PATIENCE);
        }
    }

    fn on_timer(&mut self, timer: Timer) {
        self.timers.remove(&timer);
        match timer {
            Timer::TimeLimit => self.end(TIMED_OUT, "the job reached its time limit (--timeout)"),
            Timer::Notice => self.name_the_slow(),
            Timer::Connect => {
                if let Some(crew) = self.crews.values().find(|crew| crew.is_silent()) {
                    self.end(
                        1,
                        &format!(
                            "{}: the launch agent did not answer in time (--node-timeout)",
                            crew.host
                        ),
                    );
                }
            }
            Timer::Force => self.end(128 + self.interrupted.map_or(0, |signal| signal as i32), ""),
            // Output is not thrown away for being read slowly, unless we were told to stop.
            Timer::Abandon
                if console::is_busy()
                    && self.interrupted.is_none()
                    && self.verdict != Some(TIMED_OUT) =>
            {
                self.set_timer(Timer::Abandon, PATIENCE);
            }
            Timer::Abandon => {
                self.abandon(|_| true);
                self.abandoned = true;
                self.set_timer(Timer::Abandon, Duration::from_secs(1));
            }
            Timer::Progress => self.show_progress(),
            Timer::Suspend => _ = raise(Signal::SIGSTOP),
        }
    }

    /// The hub speaks up only for ranks that are waited for, and cannot know how far a host has come.
    fn name_the_slow(&self) {
        let mut slow = self
            .crews
            .values()
            .filter(|crew| !crew.started && matches!(crew.handle, Handle::Remote(_)));
        let Some(first) = slow.next().filter(|_| self.verdict.is_none()) else {
            return;
        };
        let cause = match first.is_silent() {
            true => "its launch agent has not answered",
            false => {
                "it has not connected back to this machine; check the firewall, --interfaces and --ports"
            }
        };
        let others = match slow.count() {
            0 => String::new(),
            count => format!(" (and {count} more)"),
        };
        self.say(&format!(
            "still waiting for {}{others}: {cause}",
            first.host
        ));
    }

    fn show_progress(&mut self) {
        let Some(slowest) = self
            .crews
            .values()
            .find(|crew| !crew.started)
            .filter(|_| self.verdict.is_none())
        else {
            return console::erase_progress();
        };
        let (ready, all) = (
            self.crews_started - self.connecting,
            self.crews_started + self.queue.len(),
        );
        console::show_progress(&format!(
            "rollcall: {ready} of {all} hosts have started; waiting for {}",
            slowest.host
        ));
        self.set_timer(Timer::Progress, Duration::from_millis(250));
    }

    /// Ends the job early. The first reason stands, since later ones follow from it.
    fn end(&mut self, status: i32, message: &str) {
        if self.verdict.is_some() {
            return;
        }
        self.verdict = Some(status);
        self.say(message);
        self.queue.clear();
        self.tell_all(&Command::Stop);
        self.hub.end(status, message);
        // ssh may wait long for a dead host. srun is prompt, and would leave its step behind if it were killed.
        self.abandon(|crew| crew.is_silent() && matches!(self.plan.reach, Reach::Shell(_)));
        self.set_timer(Timer::Abandon, PATIENCE);
    }

    fn abandon(&self, which: impl Fn(&Member) -> bool) {
        for crew in self.crews.values() {
            match &crew.handle {
                Handle::Remote(remote) if which(crew) => remote.abandon(),
                _ => {}
            }
        }
    }

    fn tell_all(&self, command: &Command) {
        self.crews
            .values()
            .for_each(|crew| crew.command(command.clone()));
    }

    fn say(&self, message: &str) {
        if !message.is_empty() {
            let _ = self.printer.send(Some((
                Stream::Error,
                format!("rollcall: {message}\n").into(),
            )));
        }
    }

    fn set_timer(&mut self, timer: Timer, delay: Duration) {
        self.timers.insert(timer, Instant::now() + delay);
    }
}

fn describe(exit: Exit) -> String {
    match exit {
        Exit::Signal(number) => match Signal::try_from(number) {
            Ok(signal) => format!("was killed by {signal}"),
            Err(_) => format!("was killed by signal {number}"),
        },
        _ => format!("exited with status {}", exit.failure().unwrap_or(0)),
    }
}

fn serve(hub: &Hub, events: &Sender<Event>) {
    loop {
        let Some(event) = hub.next_event(None).transpose() else {
            continue;
        };
        let last = matches!(event, Ok(HubEvent::Finished) | Err(_));
        if events.send(Event::Hub(event)).is_err() || last {
            return;
        }
    }
}

fn print(texts: &Receiver<Option<(Stream, Vec<u8>)>>, events: &Sender<Event>) {
    texts
        .iter()
        .map_while(|text| text)
        .for_each(|(stream, text)| _ = console::write(stream, &[&text]));
    console::erase_progress();
    let _ = events.send(Event::Printed);
}

/// Reads a piece of standard input for each credit, so that a rank which does not read costs no memory.
fn read_input(credits: &Receiver<()>, events: &Sender<Event>) {
    let mut buffer = vec![0; 64 << 10];
    for () in credits {
        let length = loop {
            match std::io::stdin().read(&mut buffer) {
                Ok(length) => break length,
                // A terminal refuses while we are in the background, and nothing says when that ends.
                Err(error)
                    if error.kind() == ErrorKind::WouldBlock || std::io::stdin().is_terminal() =>
                {
                    std::thread::sleep(Duration::from_millis(100));
                }
                Err(_) => break 0,
            }
        };
        if events.send(Event::Input(buffer[..length].into())).is_err() || length == 0 {
            return;
        }
    }
}
