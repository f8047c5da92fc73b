import { useMutation } from "@tanstack/preact-query";
import { useState } from "preact/hooks";
import { api, documentOf } from "./api/client";
import { queryClient } from "./api/polling";
import { storeToken } from "./api/token";
import { TextField } from "./components/Field";
import { Form, SubmitButton } from "./components/Form";
import { Page } from "./components/Page";
import { ErrorNote } from "./components/ProblemNote";

export function SignIn() {
  const [token, setToken] = useState("");
  const signIn = useMutation({
    async mutationFn(given: string) {
      await documentOf(api.GET("/v1/caller", { headers: { Authorization: `Bearer ${given}` } }));
      storeToken(given);
      // Nothing that an earlier client has read may be shown to this one.
      await queryClient.resetQueries();
    },
  });
  return (
    <Page title="Sign in" isNarrow>
      <div class="card">
        <Form isReady={!signIn.isPending} onSubmit={() => signIn.mutate(token.trim())}>
          <TextField
            label="Token"
            hint="An administrator lists your token in the host's config. Only this tab keeps it."
            type="password"
            pattern="[ -~]+"
            required
            value={token}
            onChange={setToken}
          />
          <ErrorNote error={signIn.error} />
          <SubmitButton>Sign in</SubmitButton>
        </Form>
      </div>
    </Page>
  );
}
