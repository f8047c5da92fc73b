"""Serves a real Keystone and a real Placement on loopback, over TLS with a private authority.

Usage: serve_cloud.py DIR. It prints one line of JSON about them, and serves until standard input ends.
"""

import grp
import json
import logging
import multiprocessing
import os
import pwd
import ssl
import subprocess
import sys
import warnings
from pathlib import Path
from wsgiref.simple_server import WSGIRequestHandler, make_server

import requests
import trustme

warnings.simplefilter("ignore")
DIR = Path(sys.argv[1])
CA = str(DIR / "ca.pem")
PASSWORD = "0123 s3cret: #$x"


class QuietRequestHandler(WSGIRequestHandler):
    def log_message(self, *_):
        pass


def listen(authority):
    server = make_server("127.0.0.1", 0, None, handler_class=QuietRequestHandler)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    server.socket = tls.wrap_socket(server.socket, server_side=True)
    server.base_environ["HTTPS"] = "on"
    return server, f"https://127.0.0.1:{server.server_port}"


def serve(server, load):
    def run():
        logging.disable()
        sys.argv[1:] = []
        server.set_app(load())
        server.serve_forever()

    multiprocessing.get_context("fork").Process(target=run, daemon=True).start()


def load_keystone():
    from keystone.server import wsgi

    return wsgi.initialize_public_application()


def load_placement():
    from placement import wsgi

    return wsgi.init_application()


def set_up_keystone(url):
    (DIR / "keystone.conf").write_text(
        f"[database]\nconnection = sqlite:///{DIR}/keystone.db\n[identity]\npassword_hash_rounds = 4\n"
        f"[fernet_tokens]\nkey_repository = {DIR}/keys\n[fernet_receipts]\nkey_repository = {DIR}/keys\n"
    )
    manage = [Path(sys.executable).with_name("keystone-manage"), "--config-file", DIR / "keystone.conf"]
    owner = [
        "--keystone-user",
        pwd.getpwuid(os.getuid()).pw_name,
        "--keystone-group",
        grp.getgrgid(os.getgid()).gr_name,
    ]
    bootstrap = [
        "--bootstrap-password",
        PASSWORD,
        "--bootstrap-region-id",
        "RegionOne",
        "--bootstrap-internal-url",
        url,
    ]
    for verb in (["db_sync"], ["fernet_setup", *owner], ["bootstrap", *bootstrap]):
        done = subprocess.run([*manage, *verb], capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr


def set_up_placement(keystone):
    (DIR / "placement.conf").write_text(
        f"[placement_database]\nconnection = sqlite:///{DIR}/placement.db\nsync_on_startup = true\n"
        f"[keystone_authtoken]\nauth_type = password\nauth_url = {keystone}/v3\nwww_authenticate_uri = {keystone}\n"
        f"cafile = {CA}\nusername = admin\npassword = {PASSWORD.replace('$', '$$')}\nproject_name = admin\n"
        "user_domain_id = default\nproject_domain_id = default\n"
    )


def populate(keystone, placement):
    def call(method, path, body=None):
        reply = requests.request(
            method, f"{keystone}/v3/{path}", json=body, headers=headers, verify=CA, timeout=600
        )
        assert reply.ok, reply.text
        return reply

    def create(path, kind, **fields):
        return call("POST", path, {kind: fields}).json()[kind]

    headers = {}
    admin = {"name": "admin", "domain": {"id": "default"}}
    identity = {"methods": ["password"], "password": {"user": {**admin, "password": PASSWORD}}}
    reply = call("POST", "auth/tokens", {"auth": {"identity": identity, "scope": {"project": admin}}})
    headers["X-Auth-Token"], token = reply.headers["X-Subject-Token"], reply.json()["token"]
    service = create("services", "service", type="placement", name="placement")
    create(
        "endpoints",
        "endpoint",
        service_id=service["id"],
        interface="public",
        region_id="RegionOne",
        url=placement,
    )
    reader = create("users", "user", name="reader", password=PASSWORD, domain_id="default")
    role = call("GET", "roles?name=reader").json()["roles"][0]
    call("PUT", f"projects/{token['project']['id']}/users/{reader['id']}/roles/{role['id']}")
    credential = create(
        f"users/{token['user']['id']}/application_credentials", "application_credential", name="check"
    )
    return {
        "token": headers["X-Auth-Token"],
        "credential_id": credential["id"],
        "credential_secret": credential["secret"],
    }


def main():
    os.environ.update(OS_KEYSTONE_CONFIG_DIR=str(DIR), OS_PLACEMENT_CONFIG_DIR=str(DIR))
    authority = trustme.CA()
    authority.cert_pem.write_to_path(CA)
    (keystone_server, keystone), (placement_server, placement) = listen(authority), listen(authority)
    set_up_placement(keystone)
    serve(placement_server, load_placement)
    set_up_keystone(keystone)
    serve(keystone_server, load_keystone)
    facts = {"keystone": keystone, "placement": placement, "ca": CA, "password": PASSWORD}
    print(json.dumps(facts | populate(keystone, placement)), flush=True)
    sys.stdin.read()


main()
