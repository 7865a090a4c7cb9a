//! Dispatches the requests of admitted minions.

use brine_transport::Incoming;
use brine_wire::ToMaster;
use brine_wire::minion::plans::PlanQuery;
use brine_wire::minion::register::AwaitReplication;

use crate::api::Master;
use crate::cluster::membership::View;
use crate::minions::sessions::Admitted;
use crate::minions::sources;

/// The minion's identity comes only from the session, so a minion can change only its own data.
pub(super) fn dispatch(
    minion: &Admitted,
    Incoming { message, responder }: Incoming<ToMaster>,
    master: &Master,
) {
    let (id, epoch) = (minion.id(), minion.epoch());
    match message {
        ToMaster::Register(call) => master.registry.register(id, epoch, call, responder),
        ToMaster::SourceFailed(failure) => {
            master.registry.source_failed(id, epoch, failure, responder)
        }
        ToMaster::AwaitReplication(AwaitReplication {}) => {
            let (id, cluster, sync_digest) =
                (id.clone(), master.cluster.clone(), master.sync_digest.clone());
            tokio::spawn(async move {
                sources::await_replication(&id, &cluster, &sync_digest).await;
                responder.reply::<AwaitReplication>(&());
            });
        }
        // A recorded gap is permanent. Refuse the batch until we have caught up: a peer may have
        // the lost events.
        ToMaster::Events(batch)
            if batch.lost > 0 && master.cluster.with_view(View::is_catching_up) =>
        {
            responder.fail("the master is catching up with its cluster");
        }
        ToMaster::Events(batch) => master.events.receive(id, epoch, batch, responder),
        ToMaster::ConfirmReplication(_) => master.events.confirm(&master.cluster, responder),
        ToMaster::Claim(claim) => master.jobs.claim((id, epoch, minion.daemon()), claim, responder),
        ToMaster::Returns(returns) => master.jobs.handle_returns((id, epoch), returns, responder),
        ToMaster::MineUpdate(update) => master.mine.update(id, epoch, update, responder),
        ToMaster::MineQuery(query) => master.mine.query(id, query, responder),
        ToMaster::CompilePillar(request) => master.pillars.serve(id, epoch, request, responder),
        ToMaster::CompileResourcePillar(request) => {
            super::resource_pillar::serve(id, request, responder, master)
        }
        ToMaster::OpenJobFiles(request) => {
            super::job_commits::serve_files((id, epoch), request, responder, master)
        }
        ToMaster::CompileJobPillar(request) => {
            super::job_commits::serve_pillar((id, epoch), request, responder, master)
        }
        ToMaster::ReadPillar(request) => master.pillars.serve_more(id, request, responder),
        ToMaster::OpenFiles(_) => master.files.serve_open(master.nodegroups.get(), responder),
        ToMaster::FetchFile(request) => master.files.serve(request, responder),
        ToMaster::FetchFiles(request) => master.files.serve_many(request, responder),
        ToMaster::ListFiles(request) => master.files.serve_list(request, responder),
        ToMaster::ListEntries(request) => master.files.serve_entries(request, responder),
        ToMaster::ListFilesBelow(request) => master.files.serve_list_below(request, responder),
        ToMaster::PlanQuery(query) => {
            let (id, planner) = (id.clone(), master.planner.clone());
            tokio::spawn(async move {
                responder.reply::<PlanQuery>(&planner.handle_query(&id, query).await);
            });
        }
    }
}
