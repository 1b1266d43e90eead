//! Requests as clients write them, and the calls and replies that they lead to.

use std::sync::Arc;

use super::Session;
use crate::client::call::{Answer, Call, Get, KeyValue, Owner, Question, Wait};
use crate::client::testing::{Harness, child, job};
use crate::error::ErrorKind;
use crate::job::Rank;
use crate::job::world::Namespace;
use crate::pmix::value::Value;

fn client_of(namespace: Namespace) -> Harness {
    Harness::new(Session::new(Rank(0)), namespace)
}

fn replies(client: &mut Harness) -> String {
    String::from_utf8(std::mem::take(&mut client.written)).unwrap()
}

fn pmi1(client: &mut Harness, line: &str) -> String {
    client.send(format!("{line}\n").as_bytes()).unwrap();
    replies(client)
}

fn pmi2(client: &mut Harness, text: &str) -> String {
    client
        .send(format!("{:<6}{text}", text.len()).as_bytes())
        .unwrap();
    replies(client)
}

/// Hosts that have two ranks and one by turns.
fn uneven(hosts: u32) -> Namespace {
    let ranks_on = |host: u32| vec![host; 2 - host as usize % 2];
    job(&(0..hosts).flat_map(ranks_on).collect::<Vec<_>>())
}

#[test]
fn a_client_on_a_port_is_told_its_rank_whatever_it_claims() {
    let reply = pmi1(&mut client_of(job(&[0, 1])), "cmd=initack pmiid=1");
    assert_eq!(
        reply,
        "cmd=initack\ncmd=set size=2\ncmd=set rank=0\ncmd=set debug=0\n"
    );
}

#[test]
fn pmi1_gets_no_mapping_that_mpich_would_cut_short() {
    let mut counts = [0; 2];
    for hosts in 70..90 {
        let mut client = client_of(uneven(hosts));
        let mapping = client.here.namespace.layout.process_mapping();
        let reply = pmi1(&mut client, "cmd=get kvsname=job key=PMI_process_mapping");
        if mapping.len() < 674 {
            assert_eq!(reply, format!("cmd=get_result rc=0 value={mapping}\n"));
            counts[0] += 1;
        } else {
            client.answer(Err(ErrorKind::NotFound.because("no such key")));
            assert_eq!(
                replies(&mut client),
                "cmd=get_result rc=-1 msg=key_not_found\n"
            );
            counts[1] += 1;
        }
        let reply = pmi2(&mut client, "cmd=info-getjobattr;key=PMI_process_mapping;");
        assert!(reply.contains(&mapping), "{reply}");
    }
    assert!(counts[0] > 0 && counts[1] > 0, "{counts:?}");
}

#[test]
fn the_dead_ranks_of_the_clients_own_job_are_listed_as_far_as_they_fit() {
    let mut client = client_of(job(&[0; 2000]));
    let mut after_deaths = |ranks: Vec<u32>| {
        for rank in ranks {
            client
                .here
                .dead
                .insert(client.here.namespace.process(Rank(rank)));
        }
        client.here.dead.insert(child().process(Rank(1)));
        let reply = pmi1(&mut client, "cmd=get kvsname=job key=PMI_dead_processes");
        reply
            .strip_prefix("cmd=get_result rc=0 value=")
            .unwrap()
            .trim_end()
            .to_owned()
    };
    assert_eq!(after_deaths(vec![]), "");
    assert_eq!(after_deaths(vec![5, 2, 4]), "2,4,5");
    assert_eq!(after_deaths((6..500).collect()), "2,4-499");
    let cut = after_deaths((1000..2000).step_by(2).collect());
    assert!((660..674).contains(&cut.len()), "{cut}");
    assert_eq!(cut.rsplit(',').next().unwrap().len(), 4, "{cut}");
}

#[test]
fn only_a_rank_that_can_read_the_topology_file_is_told_of_it() {
    let mut client = client_of(job(&[0]));
    client.here.machine.topology_file = Some("/run/topology.xml".into());
    let get = "cmd=get kvsname=job key=PMI_hwloc_xmlfile";
    assert!(pmi1(&mut client, get).ends_with("value=/run/topology.xml\n"));
    client.here.contained.insert(Rank(0));
    assert_eq!(pmi1(&mut client, get), "");
}

#[test]
fn a_get_from_another_job_learns_of_it_and_then_fetches() {
    let (mut client, child) = (client_of(job(&[0, 1])), Arc::new(child()));
    pmi2(
        &mut client,
        "cmd=kvs-get;thrid=7;jobid=job@1;srcid=-1;key=k;",
    );
    client.here.world.insert(child.clone()).unwrap();
    let question = client.answer(Ok(Answer::Namespace(child.clone())));
    assert_eq!(question, Call::Ask(Question::Namespace("job@1".into())));

    let get = client.answer(Ok(Answer::Values {
        owner: child.process(Rank(1)),
        version: 1,
        entries: vec![KeyValue {
            key: "k".into(),
            value: Value::string("v").0,
        }],
    }));
    assert!(
        matches!(get, Call::Get(Get { owner: Owner::Any(id), wait: Wait::Briefly, .. }) if id == child.id)
    );
    assert!(
        replies(&mut client).ends_with("cmd=kvs-get-response;rc=0;thrid=7;found=TRUE;value=v;")
    );
    assert_eq!(client.session.held_bytes(), 0);
}

#[test]
fn a_child_has_disconnected_only_once_it_has_left_its_parent() {
    let mut client = client_of(child());
    pmi2(&mut client, "cmd=job-disconnect;jobid=job@2;");
    assert!(client.calls.is_empty());
    pmi2(&mut client, "cmd=job-disconnect;jobid=job;");
    assert_eq!(client.answer(Ok(Answer::Done)), Call::Disconnected);
}

#[test]
fn a_spawn_of_two_programs_carries_its_info_keys() {
    let mut client = client_of(job(&[0]));
    let first = "mcmd=spawn\nnprocs=2\nexecname=a\ntotspawns=2\nspawnssofar=1\narg1=x y\n\
                 preput_key_0=port\npreput_val_0=p\ninfo_key_0=hostfile\ninfo_val_0=hosts\n\
                 info_key_1=npernode\ninfo_val_1=1\nendcmd";
    let second = "mcmd=spawn\nnprocs=1\nexecname=b\ntotspawns=2\nspawnssofar=2\n\
                  info_key_0=host\ninfo_val_0=n1:2,n2\ninfo_key_1=path\ninfo_val_1=/bin\nendcmd";
    pmi1(&mut client, first);
    assert!(client.calls.is_empty());
    pmi1(&mut client, second);
    let Call::Ask(Question::Spawn(spawn)) = client.answer(Ok(Answer::Namespace(child().into())))
    else {
        panic!("not a spawn");
    };
    assert_eq!(replies(&mut client), "cmd=spawn_result rc=0 jobid=job@1\n");
    assert!(spawn.awaits_children);
    let [first, second] = &spawn.programs[..] else {
        panic!("{spawn:?}");
    };
    assert_eq!(first.command, ["a", "x y"]);
    assert_eq!(first.ranks, 2);
    assert_eq!(first.hostfile, Some("hosts".into()));
    assert_eq!(first.map_by.as_deref(), Some("ppr:1:node"));
    assert_eq!(second.command, ["/bin/b"]);
    assert_eq!(second.hosts, ["n1:2", "n2"]);
}

#[test]
fn a_bad_request_fails_and_the_connection_goes_on() {
    let mut client = client_of(job(&[0]));
    assert!(pmi1(&mut client, "cmd=dance").starts_with("cmd=dance_result rc=-1 msg="));
    assert!(
        pmi1(&mut client, "cmd=barrier_in group=4294967295:1").starts_with("cmd=barrier_out rc=-1")
    );
    assert!(pmi2(&mut client, "cmd=kvs-put;key=k;").contains("errmsg=kvs-put lacks its value;"));
    assert_eq!(
        pmi1(&mut client, "cmd=get_appnum"),
        "cmd=appnum rc=0 appnum=0\n"
    );
}
