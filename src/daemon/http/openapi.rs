//! The OpenAPI document, made from the routes and their types. `docs/openapi.json` is a copy.

use axum::Json;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme};
use utoipa::openapi::{Content, Info, OpenApi, Ref, ResponseBuilder};
use vgpuctl_api::client::TEMPLATES_ROUTE;

use super::pools;
use crate::compat::azure::arm::ARM_ROUTES;
use utoipa::{PartialSchema, ToSchema};
use vgpuctl_api::gpu::CordonResult;

/// Any route can answer with these errors. The flag says that only a route with a body can.
const COMMON_ERRORS: [(&str, &str, bool); 6] = [
    ("400", "The request is malformed", false),
    ("401", "Over TCP, it is from no known client", false),
    ("403", "The caller lacks the role", false),
    ("408", "The body came too slowly", true),
    ("413", "The body is too large", true),
    (
        "503",
        "The daemon is starting or busy, or its database or the driver has failed",
        false,
    ),
];

const POOL_ERRORS: [(&str, &str); 4] = [
    ("404", "It does not exist, or is another user's"),
    (
        "409",
        "Something is in its way for now: a guest, a name, a lack of room, its state, a pause or the config",
    ),
    (
        "422",
        "A value is wrong, it is over the quota, or it can never fit",
    ),
    ("429", "The caller has too many of these"),
];

fn document() -> OpenApi {
    let mut document = super::public_routes().into_openapi();
    document.info = Info::new("vgpuctl", "1");
    document.info.description = Some(
        "A host's GPUs, the jobs that cut them, and its pools. On the unix socket the caller is known by its user. Over TCP it \
         sends a token or a client certificate. GET takes a reader, and all else an administrator, \
         except that a pool's users have its routes."
            .into(),
    );
    let components = document.components.get_or_insert_default();
    // utoipa does not collect the schemas of an `IntoResponses`.
    components
        .schemas
        .insert(CordonResult::name().into(), CordonResult::schema());
    components.add_security_scheme(
        "token",
        SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer)),
    );
    components.add_security_scheme(
        "certificate",
        SecurityScheme::MutualTls {
            description: None,
            extensions: None,
            deprecated: None,
        },
    );
    document.security = Some(
        ["token", "certificate"]
            .map(|name| SecurityRequirement::new(name, [""; 0]))
            .into(),
    );
    for (route, path) in &mut document.paths.paths {
        let shape = if route.starts_with(TEMPLATES_ROUTE) {
            "TemplateRefusal"
        } else if route.starts_with(ARM_ROUTES) {
            "ArmErrorResponse"
        } else {
            "ErrorResponse"
        };
        let is_of_pools = pools::ROUTES.iter().any(|start| route.starts_with(start));
        for operation in [
            &mut path.get,
            &mut path.put,
            &mut path.post,
            &mut path.patch,
            &mut path.delete,
        ]
        .into_iter()
        .flatten()
        {
            let has_body = operation.request_body.is_some();
            let mut errors = Vec::new();
            for (status, description, needs_body) in COMMON_ERRORS {
                if has_body || !needs_body {
                    errors.push((status, description));
                }
            }
            if is_of_pools {
                errors.extend(POOL_ERRORS);
            }
            for (status, description) in errors {
                let content = Content::new(Some(Ref::from_schema_name(shape)));
                let response = ResponseBuilder::new()
                    .description(description)
                    .content("application/json", content);
                operation
                    .responses
                    .responses
                    .insert(status.into(), response.into());
            }
        }
    }
    document
}

/// Get this document
#[utoipa::path(get, path = "/v1/openapi.json", operation_id = "getOpenApi", responses((status = OK, description = "The document", body = Object)))]
pub async fn serve() -> Json<OpenApi> {
    Json(document())
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_schema_that_is_referred_to_is_defined() {
        let document = super::document();
        let schemas = &document.components.as_ref().unwrap().schemas;
        for rest in document
            .to_json()
            .unwrap()
            .split("#/components/schemas/")
            .skip(1)
        {
            let name = rest.split('"').next().unwrap();
            assert!(schemas.contains_key(name), "{name}");
        }
    }

    #[test]
    fn the_copy_in_the_docs_is_current() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/openapi.json");
        let current = super::document().to_pretty_json().unwrap() + "\n";
        if std::env::var_os("VGPUCTL_TEST_REWRITE").is_some() {
            std::fs::write(path, &current).unwrap();
        }
        assert!(
            std::fs::read_to_string(path).unwrap() == current,
            "run this test with VGPUCTL_TEST_REWRITE=1"
        );
    }
}
