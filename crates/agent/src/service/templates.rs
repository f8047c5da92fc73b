//! The calls that manage templates, which every user of a pool sees.

use vgpuctl_core::model::Name;

use crate::pool::templates::{self, Template};
use crate::pool::{IdempotencyKey, User};
use crate::service::{Service, ServiceError};

impl Service {
    pub async fn templates(&self) -> Result<Vec<Template>, ServiceError> {
        let snapshot = self.pool_snapshot().await?;
        Ok(snapshot.book.templates.values().cloned().collect())
    }

    pub async fn template(&self, name: &Name) -> Result<Template, ServiceError> {
        templates::find(&self.pool_snapshot().await?.book, name)
            .cloned()
            .map_err(ServiceError::refusal)
    }

    pub async fn create_template(
        &self,
        user: User,
        key: Option<IdempotencyKey>,
        template: Template,
    ) -> Result<(), ServiceError> {
        self.create(key, move |state, _, _| {
            templates::create(state, &user, template)
                .map(|()| 0)
                .map_err(|problem| vec![problem])
        })
        .await
        .map(drop)
    }

    pub async fn update_template(
        &self,
        user: User,
        template: Template,
    ) -> Result<(), ServiceError> {
        self.commit(move |state, _, _| {
            templates::update(state, &user, template).map_err(|problem| vec![problem])
        })
        .await
        .map(drop)
    }

    pub async fn delete_template(&self, user: User, name: Name) -> Result<(), ServiceError> {
        self.commit(move |state, _, _| {
            templates::delete(state, &user, &name).map_err(|problem| vec![problem])
        })
        .await
        .map(drop)
    }
}
