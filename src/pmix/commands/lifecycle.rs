//! `PMIx_Init`, `PMIx_Abort` and `PMIx_Finalize`.

use crate::client::call::Call;
use crate::pmix::job_data::SharedJobData;
use crate::pmix::request::{Handled, Outcome, Request};

/// What Open MPI gives as the message of a plain `MPI_Abort`.
const NO_MESSAGE: &str = "N/A";

/// The request that `PMIx_Init` makes after its hello. Its reply is the only one with no status.
pub fn handle_job_data(request: &mut Request<'_>, job_data: &SharedJobData) -> Handled {
    let mut reply = request.client.writer();
    job_data.write_own(&mut reply, request.client, request.here);
    Ok(Outcome::Reply(reply))
}

/// `PMIx_Abort`: a status, then a message for the user. It ends the job, whichever ranks it lists.
pub fn handle_abort(request: &mut Request<'_>) -> Handled {
    let status = request.reader.item()?.status()?;
    let mut message = request.reader.item()?.text()?;
    if message == NO_MESSAGE {
        message.clear();
    }
    Ok(Outcome::call(Call::Abort { status, message }))
}

/// `PMIx_Finalize`.
pub fn handle_finalize() -> Handled {
    Ok(Outcome::call(Call::Finalize))
}
