import { QueryClientProvider } from "@tanstack/preact-query";
import { render } from "preact";
import { hasLinkCode, redeemLink } from "./api/link";
import { queryClient } from "./api/polling";
import { App } from "./App";
import { applyStoredTheme } from "./components/ThemeSwitch";
import "./styles/base.css";
import "./styles/components.css";
import "./styles/pages.css";

applyStoredTheme();

// A new link to the same port changes only the fragment, which loads nothing by itself.
addEventListener("hashchange", () => {
  if (hasLinkCode()) location.reload();
});

const linkError = await redeemLink();
const root = document.body.appendChild(document.createElement("div"));
render(
  <QueryClientProvider client={queryClient}>
    <App linkError={linkError} />
  </QueryClientProvider>,
  root,
);
