import { useEffect, useState } from "preact/hooks";
import { Icon } from "./Icon";

const SHOWN_MS = 8000;

let show: ((text: string) => void) | undefined;

/** Says that an action has succeeded, on the screen and to a screen reader. */
export function announce(text: string) {
  show?.(text);
}

export function Announcer() {
  const [message, setMessage] = useState<{ text: string }>();
  show = (text) => setMessage({ text });
  useEffect(() => {
    const timer = setTimeout(() => setMessage(undefined), SHOWN_MS);
    return () => clearTimeout(timer);
  }, [message]);
  return (
    <div class="announcer" role="status">
      {message && (
        <p>
          <Icon tone="good" />
          {message.text}
        </p>
      )}
    </div>
  );
}
