// Every client of the TLS listener is a reader, so a pool's user with no role has to be another local user.

import { readFileSync } from "node:fs";
import { userInfo } from "node:os";

const NOBODY = "65534";
const { uid, username } = userInfo();

function firstSubordinateUid(): string {
  const ranges = readFileSync("/etc/subuid", "utf8")
    .split("\n")
    .map((line) => line.split(":"));
  const first = ranges.find(([owner]) => owner === username || owner === String(uid))?.[1];
  if (!first)
    throw new Error(`the console's tests need root, or a range for ${username} in /etc/subuid`);
  return first;
}

function becoming(id: string): string[] {
  return ["setpriv", `--reuid=${id}`, `--regid=${id}`, "--clear-groups"];
}

/** The command runs its arguments under this uid, as the daemon sees it. */
export const OTHER_USER =
  uid === 0
    ? { uid: NOBODY, command: becoming(NOBODY) }
    : {
        uid: firstSubordinateUid(),
        command: ["unshare", "--map-auto", "--map-root-user", ...becoming("1")],
      };
