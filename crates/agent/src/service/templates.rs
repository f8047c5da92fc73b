//! The calls that manage templates, which every user of a pool sees.

use vgpuctl_core::model::ObjectName;

use crate::pool::templates::{self, RequestTemplate};
use crate::pool::{AuthenticatedUser, IdempotencyKey};
use crate::service::{Service, ServiceError};

impl Service {
    pub async fn templates(&self) -> Result<Vec<RequestTemplate>, ServiceError> {
        let snapshot = self.pool_snapshot().await?;
        Ok(snapshot.state.templates.values().cloned().collect())
    }

    pub async fn template(&self, name: &ObjectName) -> Result<RequestTemplate, ServiceError> {
        templates::find(&self.pool_snapshot().await?.state, name)
            .cloned()
            .map_err(ServiceError::refusal)
    }

    pub async fn create_template(
        &self,
        user: AuthenticatedUser,
        key: Option<IdempotencyKey>,
        template: RequestTemplate,
    ) -> Result<(), ServiceError> {
        self.create(key, move |state, _, _| {
            templates::create(state, &user, template)
                .map(|()| 0)
                .map_err(Vec::from)
        })
        .await
        .map(drop)
    }

    pub async fn update_template(
        &self,
        user: AuthenticatedUser,
        template: RequestTemplate,
    ) -> Result<(), ServiceError> {
        self.commit(move |state, _, _| templates::update(state, &user, template).map_err(Vec::from))
            .await
            .map(drop)
    }

    pub async fn delete_template(
        &self,
        user: AuthenticatedUser,
        name: ObjectName,
    ) -> Result<(), ServiceError> {
        self.commit(move |state, _, _| templates::delete(state, &user, &name).map_err(Vec::from))
            .await
            .map(drop)
    }
}
