import { useEffect, useState } from "preact/hooks";

export function gpuLink(host: string, address: string): string {
  return `#/gpu/${host}/${address}`;
}

function currentRoute(): string[] {
  return location.hash.split("/").slice(1);
}

/** Gives the parts of the path in the fragment. Neither a host's name nor an address needs escaping. */
export function useRoute(): string[] {
  const [route, setRoute] = useState(currentRoute);
  useEffect(() => {
    const follow = () => setRoute(currentRoute());
    addEventListener("hashchange", follow);
    follow();
    return () => removeEventListener("hashchange", follow);
  }, []);
  return route;
}
