//! What every route shares.

use std::sync::Arc;

use super::settings::ApiSettings;
use crate::api::Client;

#[derive(Clone)]
pub(super) struct Http {
    pub(super) client: Client,
    pub(super) settings: Arc<ApiSettings>,
}
