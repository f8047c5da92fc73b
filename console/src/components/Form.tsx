import { createContext, type ComponentChildren } from "preact";
import { useContext } from "preact/hooks";

const IsReady = createContext(true);

interface FormProps {
  isReady: boolean;
  onSubmit: () => void;
  children: ComponentChildren;
}

export function Form({ isReady, onSubmit, children }: FormProps) {
  const submit = (event: Event) => {
    event.preventDefault();
    if (isReady) onSubmit();
  };
  return (
    <form class="stack" onSubmit={submit}>
      <IsReady.Provider value={isReady}>{children}</IsReady.Provider>
    </form>
  );
}

/** The button is never `disabled`, since it would then lose the focus. */
export function SubmitButton({
  isDestructive,
  children,
}: {
  isDestructive?: boolean;
  children: string;
}) {
  const isReady = useContext(IsReady);
  return (
    <button type="submit" class={isDestructive ? "danger" : "primary"} aria-disabled={!isReady}>
      {children}
    </button>
  );
}
